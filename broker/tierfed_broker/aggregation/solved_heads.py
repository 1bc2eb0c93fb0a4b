"""Solving a head from the fleet's feature sums, and scaling its logits so that its probabilities are calibrated."""

import numpy as np

from tierfed.heads.features import FeatureSums
from tierfed.heads.fit import SCALES, FitSums
from tierfed.heads.layout import MOST_FEATURES
from tierfed.util.arrays import Array, Floats, Mask

RIDGE = 3e-3
"""The share of its variance that is added to each feature's own."""
ROUNDING = 1e-4
"""This share of the features' mean square is added too, so that the head still holds once it is rounded to int8."""
ABSENT = -1e4
"""The logit of a class without samples. It stays the least at every scale."""
MARGIN = 3.0
OVERFIT = 0.25
"""The loss on new samples is taken to be higher by this, times the features for each sample."""
UNSEEN_ERRORS = 3
"""A head that has seen only a small part of the samples is charged so many further errors, even if it made none."""


def least_squares_head(sums: FeatureSums) -> Floats:
    """Return the ridge regression from the features to one-hot labels. Gradient rounds descend its error."""
    shares = sums.counts / sums.samples
    centre, gaps, within = _spread(sums)
    covariance = within + gaps.T @ (shares[:, None] * gaps)
    weights = np.linalg.solve(covariance + _ridge(sums, RIDGE), (shares[:, None] * gaps).T).T
    return np.column_stack([weights, shares - weights @ centre]).astype(np.float32)


def discriminant_head(sums: FeatureSums, priors: Array, rare: Mask) -> Floats:
    """Return linear discriminant analysis: the logits, if each class were Gaussian with one shared covariance.

    Unlike least squares it lets no class hide between two others, and its outputs are log-probabilities.
    """
    centre, gaps, within = _spread(sums)
    crowding = len(centre) / sums.samples
    few_samples = crowding**2
    if len(centre) > MOST_FEATURES:  # So many are frozen ones, most of which say little about these classes.
        few_samples = max(few_samples, crowding)
    weights = np.linalg.solve(within + _ridge(sums, RIDGE + few_samples), gaps.T).T
    present = sums.counts > 0
    log_priors = np.log(np.where(priors > 0, priors, priors[priors > 0].min()))
    biases = log_priors - weights @ centre - (weights * gaps).sum(axis=1) / 2
    biases[rare] += _favour(weights @ gaps.T, rare & present, ~rare & present)
    return np.column_stack([weights, np.where(present, biases, ABSENT)]).astype(np.float32)


def beats_trained_head(fit: FitSums, priors: Array, features: int, trained_accuracy: float, trained_on: float) -> bool:
    """Say whether a solved head that has this `fit` should err less on new samples than the trained one.

    Both are tried on samples that they were fitted to. That flatters the solved one more if it had only some of those
    that the other was `trained_on`. So the errors of each are raised as in Mallows's Cp.
    """
    trained_on = max(trained_on, fit.samples)
    unseen = 1 - fit.samples / trained_on
    solved_errors = fit.samples * (1 - fit.accuracy(priors)) + UNSEEN_ERRORS * unseen
    trained_errors = fit.samples * (1 - trained_accuracy)
    return solved_errors * (1 + 2 * features / fit.samples) < trained_errors * (1 + 2 * features / trained_on)


def calibrated_scale(fit: FitSums, priors: Array, features: int) -> float:
    """Return the factor on the logits: the least whose loss is within what overfitting explains of the best."""
    grid = np.linspace(np.log(SCALES[-1]), np.log(SCALES[0]), 16 * len(SCALES))
    log_losses = np.log(fit.losses(priors) + 1e-9)
    losses = np.exp(np.interp(grid, np.log(SCALES[::-1]), log_losses[::-1]))
    is_good = losses <= losses.min() + OVERFIT * features / fit.samples
    return float(np.exp(grid[is_good.argmax()]))


def _favour(products: Array, rare: Mask, common: Mask) -> float:
    """Return what to add to the rare classes' logits, so that they begin `MARGIN` deviations from a common class.

    The few samples of a rare class understate its spread, while that of a common class is well known. So a boundary
    half way between them would miss many. `products` has the inner products of the whitened class means.
    """
    if not (rare.any() and common.any()):
        return 0.0
    squares = products.diagonal()[:, None] + products.diagonal() - 2 * products
    distance = float(np.sqrt(max(0.0, squares[np.ix_(rare, common)].min())))
    return max(0.0, distance * (distance / 2 - MARGIN))


def _spread(sums: FeatureSums) -> tuple[Array, Array, Array]:
    """Return the mean features, each class's gap from them, and the covariance within classes.

    Rounding, or a device's lie, may give that a negative variance in some direction, which is taken for zero.
    """
    centre = sums.counts @ sums.means / sums.samples
    gaps = np.where(sums.counts[:, None] > 0, sums.means - centre, 0)
    variances, directions = np.linalg.eigh(sums.scatter / sums.samples)
    return centre, gaps, (directions * np.maximum(variances, 0)) @ directions.T


def _ridge(sums: FeatureSums, share: float) -> Array:
    """Return the diagonal that steadies a covariance. It is half each feature's own variance, and half the mean one."""
    shares = sums.counts / sums.samples
    squares = sums.scatter.diagonal() / sums.samples + shares @ sums.means**2
    variances = np.maximum(squares - (shares @ sums.means) ** 2, 0)
    return np.diag(share * (variances + variances.mean()) / 2 + ROUNDING * squares.mean() + 1e-20)
