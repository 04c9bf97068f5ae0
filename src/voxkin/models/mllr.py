"""Maximum likelihood linear regression (MLLR) of means, with a regression class tree (Toledano 2)."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from voxkin.arrays import Float32, Float64, Int32, Mask
from voxkin.config_base import BaseConfig
from voxkin.kernels.executor import serial_blas
from voxkin.models.bank import GaussianBank
from voxkin.models.statistics import GmmStats

MAX_CLASSES = 32
KMEANS_ITERATIONS = 5
MIN_SCATTER = 1e-6  # a class with less is not split
MIN_GAUSSIAN_OCCUPANCY = 1e-3  # in frames; a Gaussian with less is skipped
RIDGE = 1.0  # in frames: a prior toward the identity transform, which keeps the equations non-singular


class MllrConfig(BaseConfig):
    """MLLR options: the number of regression classes, the matrix structure and the back-off threshold."""

    classes: int = Field(default=1, ge=1, le=MAX_CLASSES)
    form: Literal["full", "block", "diagonal"] = "block"
    min_frames: float = Field(default=100, ge=0)


@dataclass(frozen=True, eq=False)
class MllrTransform:
    """Adds W [1, z] to each standardized mean z, with one matrix W for each regression class."""

    nodes: Int32  # (classes,): each class's node in the regression tree, in ascending order
    matrices: Float32  # (classes, dimensions, 1 + dimensions)

    def transform_means(self, bank: GaussianBank, tree: Mask) -> Float64:
        """Return the adapted means, (states, components, dimensions). A Gaussian uses its deepest class."""
        extended_means = _compute_extended_means(bank)
        offsets = np.zeros((len(extended_means), bank.dimensions))
        with serial_blas:
            for node, matrix in zip(self.nodes, self.matrices, strict=True):
                offsets[tree[node]] = extended_means[tree[node]] @ matrix.T
        return np.asarray(bank.means + (offsets / bank.projection.scale).reshape(bank.means.shape))

    def compute_mean_changes(self, bank: GaussianBank, tree: Mask) -> Float32:
        """Return what `transform_means` adds to each standardized mean, (Gaussians, dimensions)."""
        means = bank.standardized.means
        changes = np.zeros_like(means)
        with serial_blas:
            for node, matrix in zip(self.nodes, self.matrices, strict=True):
                rows = tree[node] if node else slice(None)  # a mask would copy all rows for the root
                changes[rows] = means[rows] @ matrix[:, 1:].T + matrix[:, 0]
        return changes


def regression_tree(bank: GaussianBank) -> Mask:
    """Build the regression class tree, as a mask of each node's Gaussians, (nodes, states · components).

    Node 0 is the root. Each step splits the leaf with the largest scatter in two, by k-means on the means,
    so the first 2n − 1 nodes form the tree with n classes.
    """
    means = _compute_extended_means(bank)[:, 1:]
    nodes = [np.ones(len(means), dtype=bool)]
    scatters = [means.var(axis=0).sum() * len(means)]
    with serial_blas:
        while len(nodes) < 2 * MAX_CLASSES - 1 and max(scatters) > MIN_SCATTER:
            parent = int(np.argmax(scatters))
            centered = means[nodes[parent]] - means[nodes[parent]].mean(axis=0)
            is_left = _split_cluster(centered)
            for is_member in (is_left, ~is_left):
                child = np.zeros(len(means), dtype=bool)
                child[nodes[parent]] = is_member
                nodes.append(child)
                scatters.append(centered[is_member].var(axis=0).sum() * is_member.sum())
            scatters[parent] = 0  # it is no longer a leaf
    return np.array(nodes)


def _split_cluster(points: Float64) -> Mask:
    """Return one cluster of 2-means on the zero-mean `points`, initialized along their principal axis."""
    _, eigenvectors = np.linalg.eigh(points.T @ points)
    is_left: Mask = points @ eigenvectors[:, -1] > 0
    for _ in range(KMEANS_ITERATIONS):
        left_centroid = points[is_left].mean(axis=0)
        right_centroid = points[~is_left].mean(axis=0)
        midpoint = (left_centroid + right_centroid) / 2
        is_left = (points - midpoint) @ (left_centroid - right_centroid) > 0
    return is_left


def estimate_transform(
    bank: GaussianBank, tree: Mask, stats: GmmStats, config: MllrConfig, block_size: int
) -> MllrTransform:
    """Estimate the maximum-likelihood transform of `bank`'s means from `stats`.

    Row d of each class's W solves G w = k. With ξ = [1, z] and sums over the class's Gaussians:

        G = Σ (c / σ_d²) ξ ξᵀ        k = Σ (Σx_d − c m_d) / σ_d² ξ

    A class with fewer than `config.min_frames` frames backs off to its nearest ancestor that has enough,
    and the root backs off to a diagonal transform. `block_size` applies to the block-diagonal form, and
    is normally the number of cepstra.
    """
    occupancy = stats.zeroth_order.ravel()
    dimensions = bank.dimensions
    tree = tree[: 2 * config.classes - 1]
    deepest_nodes = np.zeros(len(occupancy), np.int32)
    for node, is_member in enumerate(tree):
        if occupancy[is_member].sum() >= max(config.min_frames, 1):
            deepest_nodes[is_member] = node
    form = config.form if occupancy.sum() >= config.min_frames else "diagonal"
    block_size = {"full": dimensions, "block": block_size, "diagonal": 1}[form]

    extended_means = _compute_extended_means(bank)
    scale = bank.projection.scale.astype(np.float64)
    precisions = 1 / (bank.variances * scale**2).reshape(-1, dimensions)
    centered_sums = stats.first_order - stats.zeroth_order[..., None] * bank.means
    residuals = (centered_sums * scale).reshape(-1, dimensions)
    nodes = np.unique(deepest_nodes)
    matrices = np.zeros((len(nodes), dimensions, 1 + dimensions), np.float32)
    upper_triangle = np.triu_indices(1 + block_size)
    with serial_blas:
        for matrix, node in zip(matrices, nodes, strict=True):
            gaussians = np.flatnonzero(tree[node] & (occupancy > MIN_GAUSSIAN_OCCUPANCY))
            for start in range(0, dimensions, block_size):
                rows = slice(start, start + block_size)
                columns = np.r_[0, 1 + start : 1 + start + block_size]
                matrix[rows, columns] = _solve_block(
                    extended_means[gaussians][:, columns],
                    precisions[gaussians, rows],
                    occupancy[gaussians],
                    residuals[gaussians, rows],
                    upper_triangle,
                )
    return MllrTransform(nodes, matrices)


def _solve_block(
    extended_means: Float64,
    precisions: Float64,
    occupancy: Float64,
    residuals: Float64,
    upper_triangle: tuple[NDArray[np.intp], ...],
) -> Float64:
    """Solve G w = k for each row of one diagonal block of W. Returns (block_size, 1 + block_size).

    `extended_means` is (Gaussians, 1 + block_size); `precisions` and `residuals` are (Gaussians, block_size).
    G is symmetric, so only the entries at `upper_triangle` are computed.
    """
    block_size = precisions.shape[1]
    transposed = np.ascontiguousarray(extended_means.T)  # rows are much faster to slice than columns
    products = np.concatenate([transposed[row] * transposed[row:] for row in range(1 + block_size)])
    upper_values = (products @ (precisions * occupancy[:, None])).T
    rows, columns = upper_triangle
    gram_matrices = np.zeros((block_size, 1 + block_size, 1 + block_size))
    gram_matrices[:, rows, columns] = upper_values
    gram_matrices[:, columns, rows] = upper_values
    targets = (precisions * residuals).T @ extended_means
    regularized = gram_matrices + RIDGE * np.eye(1 + block_size)
    return np.asarray(np.linalg.solve(regularized, targets[..., None])[..., 0])


def _compute_extended_means(bank: GaussianBank) -> Float64:
    """Return [1, z] for each Gaussian's standardized mean z, (states · components, 1 + dimensions)."""
    center, scale, _ = bank.projection
    standardized = ((bank.means - center) * scale).reshape(-1, bank.dimensions)
    return np.hstack([np.ones((len(standardized), 1)), standardized])
