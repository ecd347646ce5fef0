# mgcv's REML fit, in which quasi-Poisson's scale is held at the moment estimate of docs/conventions.md.
gam_by_moments <- function(formula, family, data, ...) {
  fit <- function(scale) suppressWarnings(gam(formula, family, data, method = "REML", scale = scale, ...))
  m <- fit(0)
  if (family$family != "quasipoisson") return(m)
  for (round in 1:60) {
    mu <- fitted(m)
    X <- model.matrix(m)
    left <- 1 - mu * rowSums((X %*% m$Vp) * X) / m$sig2
    weight <- 1 / (pmax(m$y - (m$y - mu) / left, 0) + 4 * m$sig2)
    m <- fit(sum(weight * (m$y - mu)^2) / sum(weight * mu * left))
  }
  m
}
