"""Prior-weighted logistic regression, which maps features to a log-likelihood ratio (LLR)."""

import numpy as np
import scipy

from voxkin.arrays import Float64, Mask

MAX_ITERATIONS = 100
CONVERGENCE_TOLERANCE = 1e-12  # of the squared Newton decrement
MIN_RIDGE = 1e-9  # keeps the Hessian invertible


def fit_llr(
    inputs: Float64,
    is_target: Mask,
    *,
    prior: float = 0.5,
    weights: Float64 | None = None,
    ridge: Float64 | float = 0,
) -> Float64:
    """Return the coefficients w for which `inputs @ w` is the best-calibrated LLR.

    `inputs` has shape (trials, features). Include a column of ones to fit a bias.

    Newton's method minimizes π mean log(1 + e^−z) over targets + (1 − π) mean log(1 + e^z) over non-targets
    + ½ Σ `ridge` w², where π is `prior` and z = inputs @ w + logit π. The means are weighted by `weights`,
    of shape (trials,).
    """
    if weights is None:
        weights = np.ones(len(inputs))
    target_scale = prior / weights[is_target].sum()
    nontarget_scale = (1 - prior) / weights[~is_target].sum()
    trial_weights = weights * np.where(is_target, target_scale, nontarget_scale)
    signs = np.where(is_target, 1.0, -1.0)
    penalty = np.broadcast_to(ridge, inputs.shape[1]) + MIN_RIDGE
    prior_log_odds = scipy.special.logit(prior)

    def compute_loss(coefficients: Float64) -> float:
        log_odds = inputs @ coefficients + prior_log_odds
        cross_entropy = trial_weights @ np.logaddexp(0, -signs * log_odds)
        return float(cross_entropy + penalty @ coefficients**2 / 2)

    coefficients = np.zeros(inputs.shape[1])
    loss = compute_loss(coefficients)
    for _ in range(MAX_ITERATIONS):
        posteriors = scipy.special.expit(inputs @ coefficients + prior_log_odds)
        gradient = inputs.T @ (trial_weights * (posteriors - is_target)) + penalty * coefficients
        curvatures = trial_weights * posteriors * (1 - posteriors)
        hessian = (inputs.T * curvatures) @ inputs + np.diag(penalty)
        step = np.linalg.solve(hessian, gradient)
        if gradient @ step < CONVERGENCE_TOLERANCE:
            break
        new_loss = compute_loss(coefficients - step)
        while new_loss > loss:  # backtracking line search
            step /= 2
            new_loss = compute_loss(coefficients - step)
        coefficients = coefficients - step
        loss = new_loss
    return coefficients
