# Simulates the data sets in this folder, and writes R's results on them to expected.json.
# Run from this folder: Rscript make_expected.R
# Debian packages: r-cran-mass r-cran-sandwich r-cran-pscl r-cran-glmmtmb r-cran-jsonlite
suppressMessages({library(MASS); library(sandwich); library(pscl); library(jsonlite)})
tight <- glm.control(epsilon = 1e-13, maxit = 200)
set.seed(20)

n <- 300
d <- data.frame(
  age = round(runif(n, 20, 80)), dose = round(rnorm(n), 3),
  site = sample(c("a", "b", "c", "d"), n, TRUE), urban = runif(n) < 0.4,
  years = round(runif(n, 0.2, 4), 2), w = round(runif(n, 0.3, 3), 2), clinic = sample(25, n, TRUE))
mu <- with(d, years * exp(-0.6 + 0.015 * age + 0.3 * dose + 0.4 * (site == "b") - 0.3 * urban))
d$y <- rnbinom(n, size = 1.8, mu = mu)
d$y_zeros <- rnbinom(n, size = 3, mu = 2 * mu) * (runif(n) > plogis(-0.8 + 0.7 * d$dose))
write.csv(d, "visits.csv", row.names = FALSE)

full <- y ~ age + dose + site + urban + offset(log(years))
fit <- function(kind, formula, w = rep(1, n)) {
  d$w <- w
  suppressWarnings(switch(kind,
    poisson = glm(formula, poisson, d, weights = w, control = tight),
    quasi_poisson = glm(formula, quasipoisson, d, weights = w, control = tight),
    negbin = glm.nb(formula, d, weights = w, control = tight)))
}
describe <- function(m) {
  errors <- function(v) sqrt(diag(v))
  list(
    coef = coef(m), bse = errors(vcov(m)), p_value = coef(summary(m))[, 4], theta = m$theta,
    theta_se = m$SE.theta, deviance = m$deviance, null_deviance = m$null.deviance,
    df_resid = m$df.residual, pearson_chi2 = sum(residuals(m, "pearson")^2), aic = AIC(m), bic = BIC(m),
    bse_robust = c(sapply(paste0("HC", 0:3), function(k) errors(vcovHC(m, type = k)), simplify = FALSE),
                   list(cluster = errors(vcovCL(m, cluster = d$clinic)))),
    first_rows = list(
      pearson = residuals(m, "pearson")[1:5], deviance = residuals(m, "deviance")[1:5],
      leverage = hatvalues(m)[1:5], cooks_distance = cooks.distance(m)[1:5],
      std_residual = rstandard(m)[1:5]))
}
kinds <- c("poisson", "quasi_poisson", "negbin")
each_kind <- function(...) sapply(kinds, function(kind) describe(fit(kind, ...)), simplify = FALSE)
given <- glm(full, negative.binomial(0.7), d, control = tight)
for (k in 1:5) given <- update(given, start = coef(given))
nested <- anova(fit("quasi_poisson", update(full, ~ . - site)), fit("quasi_poisson", full), test = "F")

two_part <- function(m) list(
  coef = coef(m), bse = sqrt(diag(vcov(m))), theta = m$theta[[1]], loglike = as.numeric(logLik(m)),
  fitted = fitted(m)[1:5], zero_probability = predict(m, type = "prob")[1:5, 1],
  pearson_chi2 = sum(residuals(m, "pearson")^2), bse_hc0 = sqrt(diag(sandwich(m))))
# pscl differentiates numerically for its errors, with a step too coarse for age in years.
two_parts <- list()
for (dist in c("poisson", "negbin")) {
  two_parts[[paste0("zero_inflated_", dist)]] <- two_part(zeroinfl(
    y_zeros ~ I(age / 100) + dose + site + urban + offset(log(years)) | dose + urban, d, dist = dist, reltol = 1e-15))
  two_parts[[paste0("hurdle_", dist)]] <- two_part(hurdle(
    y_zeros ~ I(age / 100) + dose + site + urban + offset(log(years)) | dose + urban + offset(log(years)),
    d, dist = dist, reltol = 1e-15))
}

# Small problems of many kinds, on which the likelihood often has several peaks or a boundary.
grid <- expand.grid(mean = c(0.5, 3, 40), theta = c(0.3, 3, 1e9), logit = c(-20, -2, 0.5))
problems <- do.call(rbind, lapply(seq_len(nrow(grid)), function(k) with(grid[k, ], {
  x1 <- round(rnorm(120), 2); x2 <- rbinom(120, 1, 0.4)
  y <- rnbinom(120, size = theta, mu = mean * exp(0.5 * x1 - 0.4 * x2))
  data.frame(problem = k, x1, x2, y = y * (runif(120) > plogis(logit + x1)))
})))
write.csv(problems, "zero_problems.csv", row.names = FALSE)
peaks <- list()
for (model in c("zeroinfl", "hurdle")) for (dist in c("poisson", "negbin"))
  peaks[[paste(model, dist, sep = "_")]] <- sapply(split(problems, problems$problem), function(p) tryCatch(
    suppressWarnings(as.numeric(logLik(get(model)(y ~ x1 + x2, p, dist = dist)))), error = function(e) NA))
# The largest coefficient of pscl's zero part, which tells a regular fit from a spurious maximum.
steepest <- lapply(c(poisson = "poisson", negbin = "negbin"), function(dist)
  sapply(split(problems, problems$problem), function(p) tryCatch(
    max(abs(suppressWarnings(zeroinfl(y ~ x1 + x2, p, dist = dist))$coefficients$zero)), error = function(e) NA)))

# Errors come from the exact Hessian, since those that glmmTMB prints use finite differences.
tmb <- function(...) {
  m <- glmmTMB::glmmTMB(..., data = d, control = glmmTMB::glmmTMBControl(optCtrl = list(rel.tol = 1e-13)))
  list(coef = unname(m$fit$par), bse = unname(sqrt(diag(solve(m$obj$he(m$fit$par))))), loglike = as.numeric(logLik(m)), aic = AIC(m))
}
zeros <- y_zeros ~ dose + urban + offset(log(years))
nb1 <- suppressWarnings(list(
  plain = tmb(full, family = glmmTMB::nbinom1), weighted = tmb(full, family = glmmTMB::nbinom1, weights = d$w),
  zero_inflated = tmb(zeros, ziformula = ~ dose + urban, family = glmmTMB::nbinom1),
  hurdle = tmb(zeros, ziformula = ~ dose + urban + offset(-log(years)), family = glmmTMB::truncated_nbinom1)))

write_json(
  list(plain = each_kind(full), weighted = each_kind(full, d$w),
       no_intercept = each_kind(update(full, ~ . - 1)),
       given_theta = list(coef = coef(given), bse = coef(summary(given, dispersion = 1))[, 2], aic = AIC(given)),
       nested_f = list(statistic = nested$F[2], p_value = nested$`Pr(>F)`[2]),
       two_parts = two_parts, peaks = peaks, steepest = steepest, nb1 = nb1),
  "expected.json", digits = I(12), auto_unbox = TRUE, null = "null", na = "null", pretty = TRUE)
