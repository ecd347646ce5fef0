# Writes surfaces.json: mgcv's REML fits of surfaces, varying coefficients and quasi-Poisson's random
# effects. Run it from this folder.
suppressMessages({library(mgcv); library(jsonlite)})
source("quasi.R")
set.seed(6)
d <- data.frame(x = round(runif(500), 3), z = round(runif(500, 0, 12), 2), w = round(rnorm(500), 2))
d$f <- factor(sample(c("a", "b", "c"), 500, TRUE))
d$o <- ordered(d$f)
d$g <- factor(rep(1:25, 20))
eta <- sin(4 * d$x) * cos(d$z * pi / 6) / 2 + 0.3 * d$w * d$x^2 + (d$f == "b") * sin(5 * d$x) / 3
d$y <- rnbinom(500, 30, mu = exp(2 + eta + rnorm(25, 0, 0.2)[d$g]))
cases <- list(
  list("poisson", "te(x, z)"),
  list("negbin", "te(x, z, k = c(4, 6)) + w"),
  list("poisson", 's(x, bs = "cr") + s(z, bs = "cr") + ti(x, z)'),
  list("poisson", 'te(x, z, bs = c("cr", "cc"))'),
  list("poisson", "f + te(x, z, k = 4, by = f)"),
  list("poisson", "te(x, z, w, k = 3)"),
  list("negbin", 's(x, by = w, bs = "cr")'),
  list("poisson", 'f + s(x, bs = "cr") + s(x, by = o, bs = "cr")'),
  list("quasi_poisson", 'w + s(g, bs = "re")'),
  list("poisson", 's(w, bs = "cr") + s(z, bs = "cc")')
)
families <- list(poisson = poisson, negbin = nb, quasi_poisson = quasipoisson)
fits <- lapply(cases, function(case) {
  knots <- if (grepl("cc", case[[2]])) list(z = c(0, 12))
  m <- gam_by_moments(as.formula(paste("y ~", case[[2]])), families[[case[[1]]]](), d, knots = knots)
  fit <- predict(m, d[1:40, ], se.fit = TRUE)
  table <- summary(m)$s.table
  capture.output(deviations <- gam.vcomp(m))
  list(
    family = case[[1]], terms = case[[2]], fit = fit$fit, error = fit$se.fit, edf = I(table[, 1]),
    rank = I(table[, 2]), p_value = I(table[, 4]), df = attr(logLik(m), "df"), std_dev = unlist(deviations)[[1]]
  )
})
write_json(list(data = as.list(d[names(d) != "o"]), fits = fits), "surfaces.json", digits = 8, auto_unbox = TRUE)
