"""The errors of a fit with absorbed effects."""

from dataclasses import replace

import numpy as np

from ..._backends.design import Design, Layout
from ..._backends.rows import Block, MemoryRows
from ..._fitting.estimates import Estimates
from ..._fitting.result import Fit
from ..._fitting.sums import final_sums
from ..._fitting.support.rank import judge_rank
from ..._optimize.basis import Basis
from ..._optimize.information import DenseInformation
from ..._typing import Array
from .covariance import FULL_LEVERAGE, Covariance, Sampling
from .sandwich import estimate_covariance

# Up to this many effects, the jackknife estimates them again without each cluster.
_FEW_EFFECTS = 500
NO_LEVEL = (
    "The absorbed effects have no covariance, so means, rates and their differences have no "
    "intervals. Ratios do, as from marginal_effects(ratio=True)."
)


def _columns(fit: Fit) -> Array:
    rows = fit.objective.rows
    assert isinstance(rows, MemoryRows)
    return np.vstack(rows.each(lambda block: block.design.columns(fit.parts[0].slots)))


def leverages(fit: Fit) -> Array:
    """Return the leverage of each row that was not set aside, effects included."""
    assert fit.absorbed is not None
    information = fit.absorbed.information
    X = _columns(fit)
    if (variances := information.variances()) is None:
        raise ValueError(
            "Leverages cannot be found where several absorbed factors are this large. HC2, HC3, "
            "influence and dispersion_test need them; HC1 and clustered errors do not."
        )
    return np.asarray(information.weight * (variances + np.einsum("ij,ij->i", X @ fit.bread(), X)))


def _with_leverages(fit: Fit, sampling: Sampling) -> Array:
    """Return the matrix of HC2 or HC3."""
    rows, model = fit.objective.rows, fit.objective.model
    assert isinstance(rows, MemoryRows)

    def weights_and_scores(block: Block) -> Array:
        found = model.family.derivatives(
            block.counts, model.load(block, fit.params)[1], False, False
        )
        return block.counts.weigh(np.array([np.ones(len(block.offset)), found.scores[0]]))

    weights, scores = np.hstack(rows.each(weights_and_scores))
    repeats = weights if sampling.repeated else 1.0
    leverage = leverages(fit) / repeats
    rest = np.where(leverage > FULL_LEVERAGE, np.inf, 1 - leverage)
    shares = scores**2 / repeats / rest ** (1 if sampling.cov_type == "HC2" else 2)
    influences = _columns(fit) @ fit.bread()
    return np.asarray((influences.T * shares) @ influences)


def _with_dummies(fit: Fit) -> Fit:
    """Restate a fit with a parameter for each effect, after the slopes."""
    rows = fit.objective.rows
    part = fit.parts[0]
    layout = Layout(rows.layout.n_numeric, fit.specification.latent.n_levels)

    def with_codes(block: Block) -> Block:
        codes = tuple(each.codes.astype(np.intp) for each in block.design.groups)
        return replace(block, design=Design(layout, len(block.offset), block.design.numeric, codes))

    rows = rows.map(with_codes, layout)
    levels = judge_rank(rows, np.arange(layout.numeric.stop, layout.n_slots)).basis.slots
    basis = Basis.plain(np.append(part.slots, levels), layout.n_slots)
    params = np.append(part.params, np.zeros(len(levels)))
    objective = replace(
        fit.objective, rows=rows, model=replace(fit.objective.model, bases=(basis,))
    )
    sums = final_sums(objective, params, False)
    parts = (Estimates.of(basis, params, basis.slots, None),)
    information = DenseInformation(sums.information)
    return replace(fit, parts=parts, objective=objective, sums=sums, information=information)


def absorbed_covariance(fit: Fit, sampling: Sampling, scale: float) -> Covariance:
    """Return the covariance of the constant, which is unknown, and then of the slopes."""
    n_slopes = len(fit.params)
    needs_leverage = sampling.cov_type in ("HC2", "HC3")
    has_few = sum(fit.specification.latent.n_levels) <= _FEW_EFFECTS
    whole = _with_dummies(fit) if sampling.cov_type == "cluster" and has_few else fit
    plain = sampling._replace(cov_type="HC0") if needs_leverage else sampling
    found = estimate_covariance(whole, whole.objective.rows, plain, scale).part(slice(0, n_slopes))
    matrix = _with_leverages(fit, sampling) if needs_leverage else found.matrix
    unknown = found.unknown[:, (1e-12 * matrix.diagonal() < found.unknown.T**2).any(axis=1)]
    unknown = np.pad(unknown, ((1, 0), (1, 0)))
    unknown[0, 0] = 100.0  # So long that no share of it passes for negligible.
    return replace(found, matrix=np.pad(matrix, (1, 0)), unknown=unknown, kind=sampling.cov_type)


def with_constant(part: Estimates) -> Estimates:
    """Make the constant a parameter, as `absorbed_covariance` has it, though it is no term."""
    return replace(
        part, slots=np.append(0, part.slots), params=np.append(part.coef[0], part.params)
    )
