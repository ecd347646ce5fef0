# Writes far_values.json: fits by mgcv to columns with far values. Run it from this folder.
library(mgcv)

spread <- function(step) (1:400 * step) %% 1
u <- spread(0.6180339887)
z <- spread(0.7548776662)
y <- qpois(((1:400)^2 * 0.4142135624) %% 1, exp(1 + 0.7 * sin(6 * u)))
cases <- list(
  "far" = data.frame(x = c(9999999, u[-1]), y = c(3, y[-1])),
  "far with no events" = data.frame(x = c(9999, u[-1]), y = c(0, y[-1])),
  "lognormal" = data.frame(x = exp(2 * qnorm(u)), y = y),
  "clumps" = data.frame(x = u + 1000 * (u > 0.5), y = y)
)
formulas <- list("s(x)" = y ~ s(x, bs = "cr"), "te(x, z)" = y ~ te(x, z))
results <- lapply(cases, function(data) lapply(formulas, function(formula) {
  m <- gam(formula, poisson, cbind(data, z), method = "REML")
  stopifnot(m$outer.info$conv == "full convergence")
  list(deviance = deviance(m), edf = sum(m$edf) - 1)
}))
jsonlite::write_json(results, "far_values.json", auto_unbox = TRUE, pretty = TRUE)
