# Writes levels.json: lme4's adaptive quadrature and survey's design-based errors.
# Run it from this folder.
suppressMessages({library(lme4); library(survey); library(jsonlite)})
set.seed(3)

rare <- data.frame(g = rep(1:400, times = sample(1:3, 400, TRUE)))
rare$x <- round(rnorm(nrow(rare)), 2)
rare$y <- rpois(nrow(rare), exp(-2 + 0.4 * rare$x + rnorm(400, 0, 1.2)[rare$g]))
control <- glmerControl("bobyqa", optCtrl = list(rhoend = 1e-9), tolPwrss = 1e-12)
quadrature <- lapply(c(`3` = 3, `25` = 25), function(n) {
  m <- glmer(y ~ x + (1 | g), rare, poisson, nAGQ = n, control = control)
  list(coef = fixef(m), bse = sqrt(diag(as.matrix(vcov(m)))), std_dev = m@theta)
})

sample <- data.frame(stratum = rep(1:6, each = 40), unit = rep(1:4, 60))
sample$unit[sample$stratum == 1] <- rep(1:2, 20)
sample$x <- round(rnorm(240), 2)
sample$f <- rep(c("a", "b", "c"), 80)
sample$w <- round(runif(240, 200, 3000))
sample$w[c(5, 77, 140)] <- 0
shared <- rnorm(24, 0, 0.3)[4 * sample$stratum - sample$unit + 1]
sample$y <- rnbinom(240, 3, mu = exp(1 + 0.3 * sample$x + shared))
units <- svydesign(~unit, strata = ~stratum, weights = ~w, data = sample, nest = TRUE)
designs <- list(
  rows = svydesign(~1, weights = ~w, data = sample),
  strata = svydesign(~1, strata = ~stratum, weights = ~w, data = sample),
  CR1 = units
)
survey <- lapply(designs, function(design) {
  m <- suppressWarnings(svyglm(y ~ x + f, design, family = quasipoisson(), epsilon = 1e-13))
  list(coef = coef(m), bse = SE(m), df = degf(design))
})
# The stratified jackknife, with one Newton step for each replicate.
one_step <- function(w, data) {
  X <- model.matrix(~ x + f, data)
  mu <- drop(exp(X %*% survey$CR1$coef))
  drop(solve(crossprod(X, w * mu * X), crossprod(X, w * (data$y - mu))))
}
replicates <- withReplicates(as.svrepdesign(units, "JKn", mse = TRUE), one_step)
survey$cluster <- modifyList(survey$CR1, list(bse = SE(replicates)))

found <- list(rare = as.list(rare), quadrature = quadrature, sample = as.list(sample), survey = survey)
write_json(found, "levels.json", digits = 10, auto_unbox = TRUE)
