# Writes lonely.json: a survey in which two strata have one unit. Run it from this folder.
suppressMessages({library(survey); library(jsonlite)})
options(survey.lonely.psu = "adjust")
sample <- as.data.frame(fromJSON("levels.json")$sample)
sample <- sample[sample$stratum > 2 | sample$unit == 1, ]
design <- svydesign(~unit, strata = ~stratum, weights = ~w, data = sample, nest = TRUE)
m <- suppressWarnings(svyglm(y ~ x + f, design, family = quasipoisson(), epsilon = 1e-13))
# The jackknife, with one Newton step for each replicate.
one_step <- function(w, data) {
  X <- model.matrix(~ x + f, data)
  mu <- drop(exp(X %*% coef(m)))
  drop(solve(crossprod(X, w * mu * X), crossprod(X, w * (data$y - mu))))
}
replicates <- withReplicates(as.svrepdesign(design, "JKn", mse = TRUE), one_step)
found <- list(CR1 = unname(SE(m)), cluster = unname(SE(replicates)))
write_json(found, "lonely.json", digits = NA)
