# Expected values for tests/effects/test_absorbed.py. Run from the repository's root.
library(fixest)
set.seed(1)
data <- expand.grid(origin = 1:7, to = 1:7, year = 1:5)
data <- data[data$origin != data$to, ]
n <- nrow(data)
data$pair <- 7 * data$origin + data$to
data$x <- round(rnorm(n) + data$origin / 4, 3)
data$z <- rbinom(n, 1, 0.4)
data$y <- rnbinom(n, 2, mu = exp(0.4 * data$x - 0.3 * data$z + rnorm(56, 0, 1.2)[data$pair]))
fit <- fepois(
  y ~ x + z | origin^year + to^year + pair, data, cluster = ~pair, ssc = ssc(adj = FALSE),
  glm.tol = 1e-12, fixef.tol = 1e-11
)
found <- list(data = data, coef = unname(coef(fit)), error = as.vector(se(fit)), deviance = fit$deviance)
jsonlite::write_json(found, "tests/r/absorbed.json", dataframe = "columns", digits = NA, auto_unbox = TRUE)
