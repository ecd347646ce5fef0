"""The table of events, exposure and rate ratios by level."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from .._backends.design import Design, Layout
from .._backends.rows import MemoryRows
from .._families.poisson import Poisson
from .._fitting.driver import fit_model
from .._fitting.specification import Specification
from .._inference.conclude import sampling_of
from .._inference.covariance.covariance import CLUSTERED, combine
from .._inference.covariance.sandwich import estimate_covariance
from .._inference.tests.results import critical_value, noted
from .._reporting.explain import cautions
from .._reporting.tables import ratio_table
from .._terms.factor import FactorTerm
from .._typing import Array, Indices
from .effects import Averaging, Comparison, marginal_effects
from .inputs import Inputs
from .study import Study

_COLUMNS = ["events", "exposure", "rate"] + [
    f"{kind}_{name}" for kind in ("crude", "adjusted") for name in ("irr", "ci_lower", "ci_upper")
]


def _crude(study: Study, codes: Indices, n_levels: int, reference: int, confidence: float) -> Array:
    """Return the ratios of the crude rates, with intervals that allow for what the model does."""
    layout = Layout(0, (n_levels + 1,))
    fitted = study.fitted
    blocks = [
        replace(block, design=Design(layout, len(own), np.empty((len(own), 0)), (own,)))
        for block, own in zip(
            study.rows.blocks, (codes[span] for span in study.rows.spans), strict=True
        )
    ]
    is_poisson = isinstance(fitted.specified, Poisson)
    kind = fitted.cov_type if fitted.cov_type != "model" or is_poisson else "HC3"
    if fitted.groups and kind not in CLUSTERED:  # The coarsest grouping gives the clusters.
        kind = "cluster"
        coarsest = np.argmin([len(term.grouping) for term in fitted.schema.random])
        blocks = [
            replace(new, clusters=old.design.groups[coarsest].codes[:, None].astype(np.intp))
            for new, old in zip(blocks, study.rows.blocks, strict=True)
        ]
    rows = MemoryRows(layout, blocks)
    fit = fit_model(Specification.of(Poisson(), np.arange(1, n_levels + 1)), rows, study.control)
    if kind in CLUSTERED and blocks[0].clusters is None:
        raise ValueError("rate_table needs the cluster column in X, as fit had it.")
    sampling = sampling_of(
        fit.objective.rows, fitted.weight_kind, kind, len(fit.params), fit.sums.pearson
    )
    own = fitted.covariance
    sampling = sampling._replace(
        ways=own.ways, lags=None if np.isfinite(own.df) else own.lags, design=study.sample_design
    )
    covariance = estimate_covariance(
        fit, rows, sampling, sampling.dispersion if fitted.is_quasi else 1.0
    )
    weights = np.eye(n_levels, layout.n_slots, 1)
    coef, error = combine(fit.parts[0], weights - weights[reference], covariance)
    df = sampling.df_resid if fitted.is_quasi and np.isinf(covariance.df) else covariance.df
    reach = np.outer(error, [0, -1, 1]) * critical_value(confidence, df)
    reach[:, 0] = 0.0
    return np.asarray(np.exp(coef[:, None] + reach))


def _adjusted(inputs: Inputs, j: int, names: list[str], confidence: float) -> Array:
    """Return the ratios of the standardised rates. Those of a lone main effect are in its table."""
    fitted = inputs.study.fitted
    own = [term for term in fitted.schema.terms() if set(term.slots) & set(inputs.slots[j])]
    term = own[0] if len(own) == 1 else None
    is_direct = (
        fitted.family.has_deviance and j not in inputs.tied and not inputs.study.wrapping.transforms
    )
    if is_direct and isinstance(term, FactorTerm) and not term.in_full[0]:
        table = ratio_table(fitted, confidence, None, False).loc[term.names()]
        if len(table) == len(names) and term.factor.column == inputs.names[j]:
            return table[["irr", "ci_lower", "ci_upper"]].to_numpy()
    if j in inputs.tied:
        return np.full((len(names), 3), np.nan)
    table = marginal_effects(inputs, [j], None, None, Comparison(True), Averaging(confidence, True))
    return table[["effect", "ci_lower", "ci_upper"]].to_numpy()


def rate_table(inputs: Inputs, columns: Any, per: float, confidence: float) -> pd.DataFrame:
    """Return a row for each level of some factors."""
    study, fitted = inputs.study, inputs.study.fitted
    keys = [columns] if isinstance(columns, str | int | np.integer) else columns
    chosen = inputs.main if keys is None else [inputs.find(key, "columns") for key in keys]
    factors = [j for j in chosen if not inputs.is_continuous(j) or inputs.is_indicator(j)]
    parts = zip(fitted.parts, fitted.specified.parts, strict=False)
    of_mean = {slot for part, role in parts if role.name != "theta" for slot in part.terms}
    factors = [j for j in factors if of_mean.intersection(inputs.slots[j])]
    if not factors or (keys is not None and factors != chosen):
        raise ValueError("rate_table needs factors. Cut a number into bands, and fit those.")
    is_survey = fitted.weight_kind == "survey"
    tables = {}
    notes = [inputs.tied[j] for j in factors if j in inputs.tied]
    for j in factors:
        levels, codes = inputs.levels(j)
        reference = inputs.reference(j, levels)
        events, exposure = (
            np.bincount(codes, study.weight * each) for each in (study.y, np.exp(study.offset))
        )
        rates = per * events / exposure
        if is_survey:
            events, exposure = (
                np.bincount(codes, each) for each in (study.y, np.exp(study.offset))
            )
        names = [str(level) for k, level in enumerate(levels) if k != reference]
        crude = _crude(study, codes, len(levels), reference, confidence)
        crude[reference] = 1.0, np.nan, np.nan
        adjusted = np.insert(
            _adjusted(inputs, j, names, confidence), reference, crude[reference], 0
        )
        values = np.column_stack([events, exposure, rates, crude, adjusted])
        tables[inputs.names[j]] = pd.DataFrame(values, pd.Index(levels, dtype=object), _COLUMNS)
    unit = "units of exposure" if np.any(study.offset) else "observations, as there is no exposure"
    return noted(
        pd.concat(tables, names=["column", "level"]),
        f"Rates are per {per:,.10g} {unit}. Adjusted ratios compare the rates that the "
        "model gives all the rows at each level, so they average over any interaction.",
        "Events and exposure are the sample's. Rates and ratios are weighted." * is_survey,
        fitted.penalty.refusal,
        *cautions(fitted),
        *notes,
    )
