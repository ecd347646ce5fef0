# Writes maps.json: mgcv's REML fits of thin-plate splines, fields and groups' curves. Run it from
# this folder.
suppressMessages({library(mgcv); library(jsonlite)})
source("quasi.R")
set.seed(11)
n <- 600
d <- data.frame(x = round(runif(n), 3), z = round(rbeta(n, 2, 2), 3), w = round(rnorm(n), 2))
d$g <- factor(rep(1:15, 40))
d$f <- factor(sample(c("a", "b"), n, TRUE))
# The areas are the cells of an 8 by 6 board, and one of them has no rows.
board <- expand.grid(column = 1:8, row = 1:6)
nb <- lapply(1:48, function(k) which(abs(board$column - board$column[k]) + abs(board$row - board$row[k]) == 1))
names(nb) <- 1:48
d$area <- factor(ceiling(8 * pmax(d$x, 1e-9)) + 8 * (ceiling(6 * d$z) - 1), 1:48)
d$area[d$area == 20] <- 21
eta <- 1 + sin(4 * d$x + 3 * d$z^2) / 2 + 0.2 * d$w
d$y <- rnbinom(n, 20, mu = exp(eta + rnorm(48, 0, 0.25)[d$area]))
d$y_smooth <- rnbinom(n, 20, mu = exp(eta))
bends <- matrix(rnorm(45, 0, 0.3), 15)[d$g, ]
d$y_curves <- rpois(n, exp(1.5 + sin(3 * d$x) + rowSums(bends * cbind(1, d$x, sin(6 * d$x)))))
cases <- list(
  list("poisson", "y_smooth ~ s(x, z)"),
  list("negbin", "y_smooth ~ s(x, z, k = 60) + w"),
  list("quasi_poisson", "y_smooth ~ s(x, z, k = 15)"),
  list("poisson", "y_smooth ~ f + s(x, z, by = f)"),
  list("poisson", 'y_smooth ~ s(x, bs = "tp") + s(w, bs = "tp")'),
  list("poisson", "y_smooth ~ s(x, z, I(w / 4), k = 40)"),
  list("poisson", 'y_smooth ~ s(x, bs = "cs") + s(z, bs = "ts")'),
  list("poisson", 'y ~ w + s(area, bs = "mrf")'),
  list("negbin", 'y ~ w + s(area, bs = "mrf")'),
  list("quasi_poisson", 'y ~ w + s(area, bs = "mrf")'),
  list("poisson", 'y ~ w + s(area, bs = "mrf") + s(area, bs = "re")'),
  list("poisson", 'y_curves ~ s(x, bs = "cr") + s(x, g, bs = "fs", xt = "cr", k = 6)'),
  list("negbin", 'y_curves ~ s(x, g, bs = "fs", xt = "cr")')
)
families <- list(poisson = poisson, negbin = mgcv::nb, quasi_poisson = quasipoisson)
new <- d[1:41, ]
new$area[41] <- 20
fits <- lapply(cases, function(case) {
  formula <- as.formula(sub('"mrf"', '"mrf", xt = list(nb = nb)', case[[2]]))
  # The spellings "cs" and "ts" stand for mgcv's select = TRUE.
  select <- grepl('"cs"', case[[2]])
  if (select) formula <- y_smooth ~ s(x, bs = "cr") + s(z, bs = "tp")
  m <- gam_by_moments(formula, families[[case[[1]]]](), d, select = select, drop.unused.levels = FALSE)
  fit <- predict(m, new, se.fit = TRUE)
  list(family = case[[1]], formula = case[[2]], fit = fit$fit, error = fit$se.fit, edf = sum(m$edf))
})
write_json(list(data = as.list(d), neighbors = nb, fits = fits), "maps.json", digits = 6, auto_unbox = TRUE)
