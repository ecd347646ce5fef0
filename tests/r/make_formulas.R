# Writes R's fits of formulas to formulas.json. Run from this folder, with the folder of the public
# data as the argument: Rscript make_formulas.R ../../../shared/data
# Debian packages: r-cran-mass r-cran-sandwich r-cran-pscl r-cran-glmmtmb r-cran-emmeans r-cran-jsonlite
suppressMessages({library(MASS); library(splines); library(sandwich); library(pscl); library(jsonlite)})
tight <- glm.control(epsilon = 1e-10, maxit = 200)
read <- function(name) read.csv(if (name == "visits") "visits.csv" else file.path(commandArgs(TRUE), paste0(name, ".csv")))
C <- factor
harmonic <- function(x, period, k) do.call(cbind, lapply(1:k, function(j) cbind(sin(2 * pi * j * x / period), cos(2 * pi * j * x / period))))

# The new rows are the first six, with one column spread beyond its range on both sides.
case <- function(name, kind, text, stretch = NULL, theta = NULL, without = "FALSE") {
  d <- read(name)
  d <- d[!eval(parse(text = without), d), ]
  f <- as.formula(sub("center(", "scale(scale = FALSE, x = ", text, fixed = TRUE))
  m <- suppressWarnings(switch(kind,
    poisson = glm(f, poisson, d, control = tight), quasi_poisson = glm(f, quasipoisson, d, control = tight),
    negbin = glm.nb(f, d, control = tight),
    zero_inflated = zeroinfl(f, d, dist = "negbin", reltol = 1e-15), hurdle = hurdle(f, d, dist = "negbin", reltol = 1e-15)))
  new <- d[1:6, ]
  if (!is.null(stretch)) new[[stretch]] <- min(d[[stretch]]) + diff(range(d[[stretch]])) * seq(-0.1, 1.1, length.out = 6)
  out <- list(data = name, kind = kind, formula = text, without = without, stretch = stretch, values = if (!is.null(stretch)) new[[stretch]],
    coef = unname(coef(m)), bse = unname(sqrt(diag(vcov(m)))[names(coef(m))]), loglike = as.numeric(logLik(m)),
    predictions = unname(suppressWarnings(predict(m, new, type = "response"))))
  if (inherits(m, "glm")) {
    out$log_errors <- unname(suppressWarnings(predict(m, new, se.fit = TRUE))$se.fit)
    if (kind == "poisson") out$drop1 <- as.list(setNames(drop1(m, test = "LRT")$LRT[-1], drop.scope(m)))
  }
  out
}
visits <- function(terms, ...) case("visits", "poisson", paste("y ~", terms, "+ offset(log(years))"), ...)
cases <- list(
  visits("site * urban + age * dose"), visits("site * dose", "dose"), visits("site / urban"), visits("site / dose"),
  visits("site + site:urban:dose"), visits("urban:dose + age"), visits("site:urban"), visits("site:urban - 1"),
  visits("0 + dose + urban + site"), visits("dose:site - 1"), visits("(site + urban + dose)^2 - site:dose"),
  visits("(site + urban + dose)^3"), visits("site * urban", without = "site == 'c' & urban"),
  visits("ns(age, df = 4) * urban", "age"), visits("site * ns(age, 2) + bs(dose, df = 5)", "dose"),
  visits("bs(age, knots = c(40, 60), degree = 2)", "age"), visits("poly(age, 3):site + poly(dose, 2, raw = TRUE)", "age"),
  visits("ns(log(age), knots = c(3.7, 4), Boundary.knots = c(3.2, 4.3))", "age"), visits("scale(age) * center(dose)", "age"),
  visits("I(age > 50) * dose + I(-dose^2 / 2) + sqrt(age)"), visits("C(clinic) + I(site == 'b'):abs(dose)"),
  case("visits", "negbin", "y ~ site * dose + ns(age, 3)", "age"),
  case("visits", "zero_inflated", "y_zeros ~ site + ns(age, 2) + offset(log(years)) | dose * urban", "age"),
  case("visits", "zero_inflated", "y_zeros ~ urban | dose + offset(log(w))"),
  case("visits", "hurdle", "y_zeros ~ site:dose + offset(log(years)) | dose + offset(log(w))"),
  case("visits", "hurdle", "y_zeros ~ dose + offset(log(years)) | 0 + site"),
  case("quine", "negbin", "Days ~ Sex / (Age + Eth * Lrn)"), case("quine", "negbin", "Days ~ .^2"),
  case("doctors_smoking", "poisson", "deaths ~ smoker * age + I(age^2) + offset(log(years))", "age"),
  case("lung_deaths", "quasi_poisson", "deaths ~ ns(t, 3) + harmonic(month, 12, 2)", "t"),
  case("road_deaths", "negbin", "fatal ~ beertax + poly(unemp, 2) + state + C(year) + offset(log(pop))", "unemp"),
  case("biochemists", "zero_inflated", "article ~ gender * kids + log1p(mentor) | mentor"),
  case("biochemists", "hurdle", "article ~ gender + ns(mentor, 3) | married + log1p(mentor)"))

d <- read("visits")
m <- glm(y ~ site * dose + urban + offset(log(years)), poisson, d, control = tight)
errors <- function(v) unname(sqrt(diag(v)))
d$block <- seq_len(nrow(d)) %% 17
robust <- list(hac = errors(NeweyWest(m, lag = 5, prewhite = FALSE, adjust = FALSE)),
  two_way = errors(vcovCL(m, cluster = d[c("clinic", "block")], type = "HC0", multi0 = FALSE)),
  ljung_box = unname(Box.test(residuals(m, "pearson"), 10, "Ljung-Box")$statistic),
  pairs = as.list(summary(pairs(emmeans::emmeans(m, "site", at = list(dose = 1.5)), adjust = "none"))[c("estimate", "SE")]))
theta <- lapply(c(quadratic = "nbinom2", linear = "nbinom1"), function(family) {
  m <- glmmTMB::glmmTMB(y ~ site + dose + offset(log(years)), d, get(family, asNamespace("glmmTMB")), dispformula = ~ urban + dose)
  list(coef = unname(m$fit$par), bse = errors(solve(m$obj$he(m$fit$par))), aic = AIC(m))
})
write_json(list(cases = cases, robust = robust, theta = theta), "formulas.json",
  digits = I(10), auto_unbox = TRUE, null = "null", na = "null")
