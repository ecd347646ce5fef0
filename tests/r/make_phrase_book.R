# Writes phrase_book.json: what the calls in the manual's phrase book give on visits.csv. Run it from
# this folder.
suppressMessages({
  library(MASS); library(glmmTMB); library(pscl); library(splines); library(mgcv); library(survey)
  library(sandwich); library(emmeans); library(marginaleffects); library(jsonlite)
})
source("quasi.R")
d <- read.csv("visits.csv", stringsAsFactors = TRUE)
d$g <- factor(d$clinic)
d$ward <- (seq_len(nrow(d)) - 1) %% 5
f <- y ~ dose + site
tight <- glm.control(1e-12, 100)
p <- glm(f, poisson, d, control = tight)
q <- glm(f, quasipoisson, d, control = tight)
nb <- glm.nb(f, d)
crossed <- glm(y ~ dose + site * urban, poisson, d, control = tight)
sloped <- glm(y ~ dose * site, poisson, d, control = tight)
nb1 <- glmmTMB(f, d, nbinom1)
mixed <- glmmTMB(y ~ dose + (1 | g), d, nbinom2)
inflated <- zeroinfl(y_zeros ~ dose | urban, d, dist = "negbin")
curve <- gam(y ~ s(age, bs = "cr"), nb(), d, method = "REML")
cycle <- gam(y ~ s(age, bs = "cc"), poisson, d, method = "REML", knots = list(age = c(0, 100)))
absorbed <- fixest::fepois(y ~ dose | g + site^urban, d, cluster = ~g)
design <- svydesign(~g, strata = ~site, weights = ~w, data = d, nest = TRUE)
errors <- function(v) sqrt(diag(v))
first <- function(x) head(unname(x), 5)
out <- list(
  poisson = coef(p),
  quasi = c(errors(vcov(q)), summary(q)$dispersion),
  negbin = c(coef(nb), nb$theta, nb$SE.theta),
  given_theta = coef(glm(f, negative.binomial(2), d, control = tight)),
  nb1 = c(fixef(nb1)$cond, sigma(nb1)),
  theta_terms = exp(fixef(glmmTMB(f, d, nbinom2, dispformula = ~urban))$disp),
  inflated = coef(inflated),
  zero_chance = first(predict(inflated, type = "prob")[, 1]),
  hurdle = coef(hurdle(y_zeros ~ dose | 1, d)),
  offset_without_bar = coef(zeroinfl(y_zeros ~ dose + offset(log(years)), d)),
  spline = first(fitted(glm(y ~ urban * dose + ns(age, 4) + factor(ward), poisson, d))),
  exposure = coef(glm(y ~ dose + offset(log(years)), poisson, d)),
  weights = coef(glm(f, poisson, d, weights = w)),
  reference = coef(glm(y ~ relevel(site, "b"), poisson, d)),
  mixed = c(fixef(mixed)$cond, attr(VarCorr(mixed)$cond$g, "stddev"), first(ranef(mixed)$cond$g[, 1])),
  median_group = first(predict(mixed, re.form = NA, type = "response")),
  quadrature = lme4::fixef(lme4::glmer(y ~ dose + (1 | g), d, poisson, nAGQ = 25)),
  smooth = c(first(fitted(curve)), summary(curve)$s.table[, "edf"]),
  cycle = first(fitted(cycle)),
  random_smooth = first(fitted(gam_by_moments(y ~ dose + s(g, bs = "re"), quasipoisson(), d))),
  fepois = coef(absorbed),
  gnm = coef(gnm::gnm(y ~ dose, eliminate = g, family = quasipoisson, data = d)),
  survey = errors(vcov(svyglm(y ~ dose, design, family = quasipoisson))),
  wald = exp(confint.default(p)),
  quasi_wald = exp(confint.default(q)),
  profile = exp(suppressMessages(confint(p))),
  hc3 = errors(vcovHC(p, "HC3")),
  clustered = errors(vcovCL(p, ~g)),
  two_way = errors(vcovCL(p, ~ g + ward, type = "HC0")),
  newey_west = errors(NeweyWest(p, 4, prewhite = FALSE)),
  ljung = Box.test(residuals(p, "pearson"), 10, "Ljung")$statistic,
  influence = cbind(first(hatvalues(p)), first(cooks.distance(p)), first(rstandard(p))),
  drop1 = drop1(p, test = "LRT")$LRT[-1],
  anova = anova(glm(y ~ dose, poisson, d), p, test = "LRT")$Deviance[2],
  dispersion = c(AER::dispersiontest(p)$statistic, AER::dispersiontest(p, trafo = 2)$statistic),
  zeros = unlist(performance::check_zeroinflation(p)[c("observed.zeros", "predicted.zeros")]),
  pairs = summary(pairs(emmeans(p, "site")), type = "response")[c("ratio", "p.value")],
  pairs_at = summary(pairs(emmeans(sloped, "site", at = list(dose = 1))), type = "response")$ratio,
  pairs_averaged = summary(pairs(emmeans(crossed, "site")), type = "response")$ratio[1:3],
  means = summary(emmeans(p, "site", type = "response", offset = 0))$rate,
  slopes = avg_slopes(p)$estimate,
  ratios = avg_comparisons(p, comparison = "ratioavg")$estimate,
  averages = avg_predictions(p, variables = "site", type = "response")$estimate,
  glmnet = as.vector(coef(glmnet::glmnet(
    as.matrix(d[c("age", "dose")]), d$y, "poisson", alpha = 0.5, lambda = 0.2, standardize = FALSE, thresh = 1e-14
  )))
)
write_json(lapply(out, function(x) unname(as.vector(unlist(x)))), "phrase_book.json", digits = 10)
