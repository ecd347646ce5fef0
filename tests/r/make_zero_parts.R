# Writes zero_parts.json: glmmTMB's fits with random effects in a zero part, and the fits of a
# hurdle's logit by lme4's quadrature and by mgcv. Run it from this folder.
suppressMessages({library(glmmTMB); library(lme4); library(mgcv); library(jsonlite)})
set.seed(3)
n <- 1200
d <- data.frame(g = rep(1:40, each = 30), h = sample(15, n, TRUE), pair = rep(1:600, each = 2))
d$x <- round(rnorm(n), 2)
d$z <- round(runif(n), 3)
d$e <- round(runif(n, 0.5, 2), 2)
logit <- -0.7 + (0.5 + rnorm(40, 0, 0.6)[d$g]) * d$x + sin(6 * d$z) + rnorm(40, 0, 0.9)[d$g] + rnorm(15, 0, 0.6)[d$h]
d$y <- rnbinom(n, 4, mu = d$e * exp(1.2 + 0.3 * d$x + rnorm(40, 0, 0.4)[d$g])) * (runif(n) > plogis(logit))
d$rare <- rbinom(n, 1, plogis(-2.5 + 0.4 * d$x + rnorm(600, 0, 1.5)[d$pair])) * (1 + rpois(n, 1))
families <- list(
  inflated = list(poisson = poisson, negbin = nbinom2, negbin1 = nbinom1),
  hurdle = list(poisson = truncated_poisson, negbin = truncated_nbinom2, negbin1 = truncated_nbinom1))

fit <- function(kind, family, count, zero) {
  # glmmTMB's hurdle has the logit of a zero, and ours that of an event, with the exposure in it.
  offset <- if (kind == "hurdle") "+ offset(-log(e))"
  m <- glmmTMB(as.formula(paste("y ~", count, "+ offset(log(e))")), d, families[[kind]][[family]],
    ziformula = as.formula(paste("~", zero, offset)))
  table <- coef(summary(m))
  deviations <- function(part) unlist(lapply(VarCorr(m)[[part]], attr, "stddev"))
  # Our intervals for known groups take the variances as known.
  variances <- Filter(length, m$obj$env$parList(m$fit$par)[c("theta", "thetazi")])
  held <- glmmTMB(formula(m), d, families[[kind]][[family]], ziformula = formula(m, component = "zi"),
    start = variances, map = lapply(variances, function(each) factor(NA * each)))
  means <- predict(held, d[1:8, ], type = "response", se.fit = TRUE)
  list(kind = kind, family = family, formula = paste(count, "|", zero), loglike = logLik(m)[1], df = attr(logLik(m), "df"),
    coef = table$cond[, 1], bse = table$cond[, 2], zero_coef = table$zi[, 1], zero_bse = table$zi[, 2],
    std_dev = I(unname(c(deviations("cond"), deviations("zi")))), zero_effects = ranef(m)$zi$g[, 1],
    fitted = means$fit, log_errors = means$se.fit / means$fit)
}
cases <- do.call(c, lapply(names(families), function(kind) list(
  fit(kind, "negbin", "x + (1 | g)", "x + (1 | g)"),
  fit(kind, "poisson", "x", "x + (1 | g)"),
  fit(kind, "negbin1", "x + (1 | g)", "x + (1 | g) + (1 | h)"),
  fit(kind, "negbin", "x + (1 | g)", "x + (x | g)"))))

rare <- glmer(rare > 0 ~ x + (1 | pair), d, binomial, nAGQ = 25)
curve <- gam(y > 0 ~ x + s(z, bs = "cr"), binomial, d, method = "REML")
joint <- glmmTMB(y ~ x + (1 | g), d, nbinom2, ziformula = ~ x + s(z, bs = "cr"))
write_json(list(data = d, cases = cases,
  rare = list(coef = fixef(rare), bse = coef(summary(rare))[, 2], std_dev = getME(rare, "theta")[[1]], loglike = logLik(rare)[1]),
  curve = list(fitted = fitted(curve)[1:40], edf = summary(curve)$edf),
  joint = list(fitted = predict(joint, type = "response")[1:40])),
  "zero_parts.json", auto_unbox = TRUE, digits = 7, dataframe = "columns")
