"""MAP adaptation of a Gaussian bank to one speaker (Neiberg 3.7, appendix B)."""

from typing import Literal

import numpy as np
from pydantic import Field

from voxkin.arrays import Float64
from voxkin.config_base import BaseConfig
from voxkin.models.bank import GaussianBank
from voxkin.models.statistics import MIN_OCCUPANCY, GmmStats


class MapSettings(BaseConfig):
    """Which of the weights (w), means (m) and variances (v) to adapt, and their relevance factors."""

    update: str = Field(default="m", pattern="^[wmv]{1,3}$")
    weight_relevance: float = Field(default=16, gt=0)
    mean_relevance: float = Field(default=16, gt=0)
    variance_relevance: float = Field(default=16, gt=0)
    weight_rule: Literal["interpolated", "true-map"] = "interpolated"
    variance_rule: Literal["centred", "thesis"] = "centred"


def adapt(
    prior: GaussianBank, stats: GmmStats, config: MapSettings, variance_floor: Float64 | float = 1e-3
) -> GaussianBank:
    """MAP-adapt `prior` to the speaker whose frames gave `stats`.

    A component with occupancy c and relevance factor r has the adaptation coefficient κ = c / (c + r)
    (eq. 3.18). With T frames and K components, the update rules are:

        weights    interpolated  [κ c/T + (1 − κ) w] γ                                eq. 3.15
                   true-map      (r + c) / (K r + T)                                  eq. B.17
        means                    κ E[x] + (1 − κ) m                                   eq. 3.16
        variances  thesis        κ E[x²] + (1 − κ)(σ² + m²) − m̂²                      eq. 3.17
                   centred       κ E[(x − m̂)²] + (1 − κ)(σ² + (m − m̂)²)               eq. B.22

    m̂ is the mean of the result, adapted or not. The two variance rules agree when means and variances have
    the same relevance factor. Otherwise `thesis` can give a negative variance, which `variance_floor` clips.
    """
    occupancy = stats.zeroth_order
    data_means, data_variances = stats.compute_moments(prior)
    weights = prior.weights
    means = prior.means
    variances = prior.variances

    def interpolate_parameters(relevance: float, data_values: Float64, prior_values: Float64) -> Float64:
        kappa = occupancy / (occupancy + relevance)
        if data_values.ndim > kappa.ndim:
            kappa = kappa[..., None]
        return prior_values + kappa * (data_values - prior_values)

    if "w" in config.update:
        if config.weight_rule == "true-map":
            weights = config.weight_relevance + occupancy
        else:
            state_occupancy = np.maximum(occupancy.sum(axis=1, keepdims=True), MIN_OCCUPANCY)
            weights = interpolate_parameters(config.weight_relevance, occupancy / state_occupancy, weights)
        weights = weights / weights.sum(axis=1, keepdims=True)
    if "m" in config.update:
        means = interpolate_parameters(config.mean_relevance, data_means, means)
    if "v" in config.update:
        origin = means if config.variance_rule == "centred" else 0.0
        second_moments = interpolate_parameters(
            config.variance_relevance,
            data_variances + (data_means - origin) ** 2,
            prior.variances + (prior.means - origin) ** 2,
        )
        variances = np.maximum(second_moments - (means - origin) ** 2, variance_floor)
    return GaussianBank(weights, means, variances)
