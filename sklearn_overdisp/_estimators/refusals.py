"""The combinations of terms and settings that have no right answer, each with its reason."""

from typing import NamedTuple

import numpy as np

from .._backends.rows import MemoryRows
from .._families.family import Family
from .._families.poisson import Poisson
from .._formula.formula import Formula
from .._inference.covariance.covariance import CLUSTERED
from .._optimize.grouped import parents_of
from .._terms.training import Training

NO_ELASTIC_NET = (
    "Random effects and smooths choose their own penalty, so they cannot be combined with the "
    "elastic net. Set alpha=0."
)


class Request(NamedTuple):
    """What a fit is asked for, besides its terms."""

    family: Family
    cov_type: str
    is_penalised: bool
    is_survey: bool
    on_dask: bool
    has_nodes: bool
    """Whether quadrature was asked for by a number of nodes."""


def _refuse_with_absorbed(formula: Formula, request: Request) -> None:
    mean = formula.parts["mean"]
    if request.on_dask:
        raise ValueError("absorb() cannot be fitted on Dask. Call .compute() first.")
    others = {
        "a zero part": request.family.has_zero_part,
        "random effects": mean.random,
        "auto()": mean.auto,
        "terms for theta": "theta" in formula.parts,
        "a penalty": request.is_penalised,
        "a survey's design": request.is_survey,
        "cov_type='HAC'": request.cov_type == "HAC",
    }
    for name in (name for name, is_used in others.items() if is_used):
        raise ValueError(f"absorb() cannot be combined with {name}. Use C(g) in its place.")
    if not request.family.is_glm:
        raise ValueError(
            "With absorb(), the slopes of NB1 are biased where units have few rows. "
            "QuasiPoissonRegressor has the same variance, and no such bias."
        )


def _refuse_with_groups(request: Request) -> None:
    if request.family.has_free_dispersion and request.has_nodes:
        raise ValueError(
            "Quadrature needs a likelihood, and quasi-Poisson has none. NB1 has its variance: "
            "use NegBinRegressor(variance='linear')."
        )
    if request.is_survey:
        raise ValueError(
            "Random effects have no design-based errors. For a survey, leave them out, and name "
            "the sampling units with cluster=."
        )
    if request.cov_type not in ("model", "asymptotic", *CLUSTERED):
        raise ValueError(
            f"Random effects have no robust covariance by row, such as {request.cov_type}, since a "
            "group's rows depend on each other. Use cov_type='model', or cluster by the groups."
        )


def _refuse_with_auto(request: Request) -> None:
    if request.is_survey or request.cov_type not in ("model", "asymptotic"):
        what = "design-based errors" if request.is_survey else "robust covariance"
        raise ValueError(
            f"The terms of auto() have no {what}, since it chooses them as if the rows were "
            "independent. Use cov_type='model', or write the terms out, with s() for a curve."
        )


def refuse_combinations(formula: Formula, request: Request) -> None:
    """Raise for what cannot be combined with the formula's terms."""
    mean = formula.parts["mean"]
    if mean.absorbed:
        _refuse_with_absorbed(formula, request)
    if mean.auto and request.family.has_zero_part:
        raise ValueError(
            "auto() is not for a model with a zero part. Choose the terms with "
            "NegBinRegressor, and use its formula_."
        )
    has_groups = any(part.random for part in formula.parts.values())
    kinds = {
        "Random effects": has_groups,
        "Smooths": any(part.smooths for part in formula.parts.values()),
        "The terms of auto()": mean.auto,
    }
    for what in (what for what, is_used in kinds.items() if is_used):
        if request.on_dask:
            raise ValueError(f"{what} cannot be fitted on Dask. Call .compute() first.")
        if request.is_penalised:
            raise ValueError(NO_ELASTIC_NET)
    if mean.auto:
        _refuse_with_auto(request)
    if has_groups:
        _refuse_with_groups(request)
    zero = formula.parts.get("zero")
    is_joint = zero and (zero.random or zero.smooths) and not request.family.parts[0].events_only
    if has_groups and is_joint and request.has_nodes:
        raise ValueError(
            "Quadrature cannot serve a zero-inflated model whose zero part has groups or smooths, "
            "since the two parts' effects are integrated out together. Set quadrature=1."
        )


def refuse_with_monotone(formula: Formula, family: Family, is_lasso: bool, on_dask: bool) -> None:
    """Raise for what cannot be combined with ``monotonic_cst``."""
    reasons = {
        "a zero part, which moves the rate too. Use NegBinRegressor": family.has_zero_part,
        "the lasso. Set l1_ratio=0": is_lasso,
        "absorb(). Use C(g) or (1 | g) in its place": formula.parts["mean"].absorbed,
        "Dask. Call .compute() first": on_dask,
    }
    for reason in (reason for reason, is_used in reasons.items() if is_used):
        raise ValueError(f"monotonic_cst cannot be combined with {reason}.")


def check_nested(training: Training) -> None:
    """Raise unless every group of every random term lies within one cluster."""
    rows = training.rows
    for k, term in enumerate(training.schema.random):
        assert isinstance(rows, MemoryRows)
        codes = rows.groups(k).codes
        for clusters in np.concatenate(rows.each(lambda block: block.clusters)).T:
            if parents_of(codes, len(term.grouping), clusters) is None:
                raise ValueError(
                    f"Some groups of {term.grouping.name} have rows in several clusters, which "
                    "their random effects would tie together. Clustered errors need every group "
                    "within one cluster. Use wider clusters, or cov_type='model'."
                )


def refuse_latent(training: Training, is_lasso: bool) -> None:
    """Raise unless a model can follow a path of penalties."""
    schema = training.schema
    if schema.is_latent or training.formula.parts["mean"].auto:
        raise ValueError(NO_ELASTIC_NET)
    if training.directions:
        refuse_with_monotone(training.formula, Poisson(), is_lasso, False)
    if schema.absorbed:
        raise ValueError("absorb() cannot be combined with a penalty. Use C(g) in its place.")
