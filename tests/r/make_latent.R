# Writes glmmTMB's and mgcv's fits to latent.json. Run from this folder, with the folders of the public
# data and of the output of `python -m tests.grouped_cases FOLDER`: Rscript make_latent.R DATA FOLDER
# Debian packages: r-cran-glmmtmb r-cran-mgcv r-cran-jsonlite
suppressMessages({library(glmmTMB); library(mgcv); library(jsonlite)})
source("quasi.R")
read <- function(name) {
  paths <- file.path(commandArgs(TRUE), paste0(name, ".csv"))
  read.csv(paths[file.exists(paths)][1], stringsAsFactors = TRUE)
}
C <- factor
families <- list(poisson = poisson, negbin = nbinom2, negbin1 = nbinom1, hurdle = truncated_nbinom2)

mixed <- function(name, family, text, zero = NULL, theta = NULL, weighted = FALSE) {
  d <- read(name)
  for (g in intersect(c("clinic", "ward", "doctor", "BROOD", "LOCATION"), names(d))) d[[g]] <- factor(d[[g]])
  d$weight <- if (weighted) d$w else 1
  m <- glmmTMB(as.formula(text), d, families[[family]], weights = weight,
    ziformula = as.formula(paste("~", if (is.null(zero)) 0 else zero)), dispformula = as.formula(if (is.null(theta)) "~ 1" else theta))
  table <- coef(summary(m))$cond
  first <- ranef(m)$cond[[1]]
  list(data = name, family = family, formula = text, zero = zero, theta = theta, weighted = weighted,
    loglike = -m$fit$objective, df = length(m$fit$par), coef = I(unname(table[, 1])), bse = I(unname(table[, 2])),
    std_dev = I(unname(sort(unlist(lapply(VarCorr(m)$cond, attr, "stddev"))))),
    fitted = unname(predict(m, type = "response")[1:5]), log_errors = unname(predict(m, se.fit = TRUE)$se.fit[1:5]))
}
plain <- "y ~ x + arm + offset(log(years)) +"
owls <- "SiblingNegotiation ~ FoodTreatment * SexParent + offset(log(BroodSize)) + (1 | Nest)"
mixed_cases <- c(
  lapply(names(families)[1:3], function(f) mixed("study", f, paste(plain, "(1 | clinic)"))),
  lapply(c("(1 + x | clinic)", "(1 | clinic) + (0 + x | clinic)", "(1 | clinic / ward)", "(1 | clinic) + (1 | doctor)",
           "(1 + x | clinic) + (1 | clinic:ward) + (1 | doctor)"),
         function(r) mixed("study", "negbin", paste(plain, r))),
  list(mixed("study", "negbin", paste(plain, "(1 | clinic)"), weighted = TRUE),
    mixed("study", "negbin", paste(plain, "(1 | clinic)"), theta = "~ kind"),
    mixed("study", "negbin", "y_zeros ~ x + offset(log(years)) + (1 + x | clinic)", zero = "x"),
    mixed("study", "hurdle", "y_zeros ~ x + offset(log(years)) + (1 | clinic)", zero = "x"),
    mixed("owls", "negbin", owls), mixed("owls", "negbin1", owls), mixed("owls", "negbin", owls, zero = "1"),
    mixed("owls", "poisson", owls, zero = "FoodTreatment"),
    mixed("grouseticks", "poisson", "TICKS ~ C(YEAR) + scale(HEIGHT) + (1 | BROOD) + (1 | LOCATION)"),
    mixed("grouseticks", "negbin", "TICKS ~ C(YEAR) + scale(HEIGHT) + (1 | BROOD) + (1 | LOCATION)"),
    mixed("road_deaths", "negbin", "fatal ~ beertax + scale(unemp) + offset(log(pop)) + (1 | state) + (1 | year)")))

listed <- read("hard")
hard <- lapply(seq_len(nrow(listed)), function(k) with(listed[k, ], {
  d <- read(paste(kind, seed))
  # As theta grows without end, glmmTMB's likelihood is rounding noise. Its Poisson fit is then the bar.
  loglikes <- lapply(families[1:3], function(family) tryCatch({
    m <- suppressWarnings(glmmTMB(as.formula(as.character(formula)), d, family))
    if (abs(log(sigma(m))) > 14) NA else -m$fit$objective
  }, error = function(e) NA))
  c(list(kind = as.character(kind), seed = seed), loglikes)
}))

smooth <- function(name, family, text, theirs, knots = NULL) {
  d <- read(name)
  for (g in intersect(c("clinic"), names(d))) d[[g]] <- factor(d[[g]])
  d <- if (name == "county_data_2016_2020") d[d$Diabetes_count <= d$POP_Total, ] else d
  m <- gam_by_moments(as.formula(theirs), list(poisson = poisson(), quasi_poisson = quasipoisson(), negbin = nb())[[family]], d, knots = knots)
  s <- summary(m, dispersion = if (family == "quasi_poisson") sum(residuals(m, "pearson")^2) / m$df.residual)
  at <- round(seq(1, nrow(d), length.out = 25))
  list(data = name, family = family, formula = text, rows = at - 1, fitted = unname(fitted(m)[at]),
    edf = I(unname(s$edf[sapply(m$smooth, function(each) !inherits(each, "random.effect"))])), bse = I(unname(s$p.table[, 2])))
}
as_mgcv <- function(text) gsub("s\\((\\w+)", "s(\\1, bs = 'cr'", text)
same <- function(name, family, text) smooth(name, family, text, as_mgcv(text))
curves <- "y ~ arm + s(age) + s(x) + offset(log(years))"
smooth_cases <- c(lapply(c("poisson", "quasi_poisson", "negbin"), function(f) same("study", f, curves)), list(
  same("study", "negbin", "y ~ kind + x + s(age, by = kind, k = 7)"),
  smooth("study", "negbin", "y ~ x + s(day, period = 365)", "y ~ x + s(day, bs = 'cc')", list(day = c(0, 365))),
  smooth("study", "negbin", "y ~ arm + s(age) + (1 | clinic)", "y ~ arm + s(age, bs = 'cr') + s(clinic, bs = 're')"),
  smooth("lung_deaths", "quasi_poisson", "deaths ~ s(t) + s(month, period = 12)", "deaths ~ s(t, bs = 'cr') + s(month, bs = 'cc')", list(month = c(0, 12))),
  smooth("owls", "negbin", "SiblingNegotiation ~ FoodTreatment + s(ArrivalTime) + offset(log(BroodSize)) + (1 | Nest)",
    "SiblingNegotiation ~ FoodTreatment + s(ArrivalTime, bs = 'cr') + offset(log(BroodSize)) + s(Nest, bs = 're')"),
  same("county_data_2016_2020", "negbin", "Diabetes_count ~ Urban_Rural + s(Obesity) + s(SVI) + offset(log(POP_Total))")))
write_json(list(mixed = mixed_cases, hard = hard, smooth = smooth_cases), "latent.json",
  digits = I(10), auto_unbox = TRUE, null = "null", na = "null")
