# Writes mgcv's degrees of freedom and leverages to leverages.json. Run from this folder.
# Packages: mgcv, jsonlite
suppressMessages({library(mgcv); library(jsonlite)})
source("quasi.R")
set.seed(1)
g <- rep(1:12, each = 6)
d <- data.frame(round(matrix(rnorm(36), 12), 2)[g, ], g = g, h = rep(1:6, 12), x = round(rnorm(72), 2))
names(d)[1:3] <- c("a", "b", "c")
mean <- exp(3 + 0.3 * d$a + sin(1.5 * d$x) / 2 + rnorm(12, 0, 0.5)[g] + rnorm(6, 0, 0.3)[d$h])
d$y <- rnbinom(72, size = 15, mu = mean)
families <- list(poisson = poisson(), quasi_poisson = quasipoisson(), negbin = nb())

fit <- function(family, ours, theirs) {
  m <- gam_by_moments(as.formula(theirs), families[[family]], transform(d, g = factor(g), h = factor(h)))
  pearson <- sum(residuals(m, "pearson")^2)
  X <- model.matrix(m)
  weight <- fitted(m)^2 / m$family$variance(fitted(m))
  list(family = family, formula = ours, df_resid = m$df.residual,
    dispersion = if (family == "quasi_poisson" && grepl("|", ours, fixed = TRUE)) m$sig2 else pearson / m$df.residual,
    leverages = weight * rowSums((X %*% m$Vp) * X) / m$sig2)
}
groups <- 's(g, bs = "re")'
curve <- 's(x, bs = "cr", k = 6)'
cases <- c(
  list(fit("quasi_poisson", "y ~ x + a + b + c + (1 | g)", paste("y ~ x + a + b + c +", groups)),
    fit("quasi_poisson", "y ~ x + a + (1 | g) + (1 | h)", paste('y ~ x + a + s(h, bs = "re") +', groups))),
  lapply(names(families), fit, "y ~ a + b + c + s(x, k=6) + (1 | g)", paste("y ~ a + b + c +", curve, "+", groups)),
  lapply(names(families), fit, "y ~ s(x, k=6) + absorb(g) + absorb(h)", paste("y ~ g + h +", curve)))
write_json(list(data = d, cases = cases), "leverages.json", auto_unbox = TRUE, digits = 7, dataframe = "columns")
