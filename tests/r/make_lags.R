# Writes lags.json: dlnm's ratios for the daily deaths in Chicago. Run it from this folder, with the
# path of chicago.csv as its argument.
suppressMessages({library(dlnm); library(splines); library(sandwich); library(jsonlite)})
d <- read.csv(commandArgs(TRUE)[1])
d$day <- d$time - min(d$time)
d <- merge(data.frame(day = 0:max(d$day)), d, all.x = TRUE)
d$month <- factor(d$day %/% 30)
ratios <- function(max_lag, argvar, arglag, others, hac = FALSE) {
  is_whole <- complete.cases(tsModel::Lag(d$tmpd, 0:max_lag))
  if (argvar$fun == "ns") {
    learnt <- attributes(ns(d$tmpd[is_whole], argvar$df))
    argvar <- c(list(fun = "ns"), learnt[c("knots", "Boundary.knots")])
  }
  basis <- crossbasis(d$tmpd, max_lag, argvar, arglag)
  rows <- d[is_whole, ]
  rows$basis <- basis[is_whole, ]
  m <- glm(paste("death ~ basis +", others), quasipoisson, rows, control = glm.control(1e-12))
  own <- grep("basis", names(coef(m)))
  v <- if (hac) NeweyWest(m, 7, prewhite = FALSE) else vcov(m)
  p <- crosspred(basis, coef = coef(m)[own], vcov = v[own, own], model.link = "log", at = c(20, 85), cen = 65)
  list(overall = unname(cbind(p$allfit, p$allse)), by_lag = p$matfit[2, ], by_lag_error = p$matse[2, ])
}
spline <- function(max_lag, df) list(fun = "ns", knots = logknots(max_lag, df = df))
write_json(list(
  "lagged(ns(tmpd, 4), 10, df=4) + ns(day, 40)" = ratios(10, list(fun = "ns", df = 4), spline(10, 4), "ns(day, 40)"),
  "lagged(tmpd, 3) + o3" = ratios(3, list(fun = "lin"), list(fun = "integer"), "o3"),
  "lagged(ns(tmpd, 3), 7, df=3) + absorb(month)" = ratios(7, list(fun = "ns", df = 3), spline(7, 3), "month"),
  "lagged(tmpd, 6, df=5) + ns(day, 9)" = ratios(6, list(fun = "lin"), spline(6, 5), "ns(day, 9)", TRUE)
), "lags.json", digits = 10)
