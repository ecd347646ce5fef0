# Writes effects.json: emmeans' least-squares means, a spline's ratios, and R's spellings of terms.
# Run it from this folder.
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
d$day <- as.Date("2020-01-01") + 3 * seq_len(300)
formulas <- c(
  "factor(smoker) + as.factor(stage)", 'relevel(factor(site), ref = "b")', 'relevel(factor(site), "c")',
  'factor(site, levels = c("c", "a", "b"))', "interaction(arm, site)", "cut(age, 3)",
  "cut(age, c(0, 40, 60, Inf))", "cut(age, c(20, 35.5, 80), right = FALSE, include.lowest = TRUE)",
  'cut(age, c(0, 50, 99), labels = c("young", "old"))', "pmin(age, 60) + pmax(age, 40, 20 * years)",
  "ifelse(age > 50, years, 0)", 'ifelse(site == "a", "x", "b")', 'I(site %in% c("a", "c"))',
  "I(age %in% 30:45)", "arm + site %in% arm", "sin(2 * pi * age / 30) + cos(age)",
  "poly(age, 2, raw = T) + scale(years, scale = F)", "splines::ns(age, 2)", "scale(splines::bs(age, 4))",
  "day + ns(day, 3):smoker", 'I(day >= "2021-01-01")'
)
spelt <- lapply(formulas, function(f) unname(coef(glm(paste("y ~", f), poisson, d, epsilon = 1e-13))))
found <- list(
  formulas = setNames(spelt, formulas),
  bands = levels(cut(d$age, 3)),
  data = as.list(d[names(d) != "day"]),
  arms = kept(summary(arms)),
  cells = kept(summary(emmeans(m, ~ arm | site, offset = 0))),
  drug = ratios(summary(contrast(arms, "trt.vs.ctrl"))),
  ages = ratios(summary(contrast(ages, "trt.vs.ctrl")))
)
write_json(found, "effects.json", digits = 10)
