# Writes effects.json: emmeans' least-squares means, and a spline's ratios. Run it from this folder.
suppressMessages({library(emmeans); library(splines); library(jsonlite)})
set.seed(4)
d <- data.frame(
  arm = sample(c("control", "drug"), 300, TRUE),
  site = sample(c("a", "b", "c"), 300, TRUE, c(0.6, 0.3, 0.1)),
  stage = sample(c("early", "late"), 300, TRUE, c(0.8, 0.2)),
  smoker = rbinom(300, 1, 0.2),
  age = round(runif(300, 20, 80)),
  years = round(runif(300, 0.5, 2), 2)
)
d$y <- rnbinom(300, 3, mu = d$years * exp(0.02 * d$age - 0.4 * (d$arm == "drug") + 0.3 * d$smoker))
m <- glm(y ~ arm * site + stage + smoker + ns(age, 3) + offset(log(years)), quasipoisson, d, epsilon = 1e-13)
kept <- function(table) list(estimate = table[["emmean"]], error = table[["SE"]])
ratios <- function(table) list(estimate = table[["estimate"]], error = table[["SE"]])
arms <- suppressMessages(emmeans(m, "arm", offset = 0))
ages <- emmeans(m, "age", at = list(age = c(50, 30, 75)), offset = 0)
found <- list(
  data = as.list(d),
  arms = kept(summary(arms)),
  cells = kept(summary(emmeans(m, ~ arm | site, offset = 0))),
  drug = ratios(summary(contrast(arms, "trt.vs.ctrl"))),
  ages = ratios(summary(contrast(ages, "trt.vs.ctrl")))
)
write_json(found, "effects.json", digits = 10)
