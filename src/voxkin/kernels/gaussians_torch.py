"""PyTorch versions of the `gaussians` kernels, for a GPU. They take and return the same NumPy arrays."""

import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from voxkin.arrays import Float32, Float64, Int32
from voxkin.errors import InputError
from voxkin.kernels.gaussians import FLUSH_FRAMES, LOG_PRUNE_THRESHOLD, MAX_Z_SCORE, Projection

MAX_BLOCK_ELEMENTS = {"cuda": 1 << 25, "cpu": 1 << 21}  # in a block's largest matrix


class TorchKernels:
    """Implements `GaussianKernels` on one PyTorch device."""

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        if self._device.type == "cuda":
            num_gpus = torch.cuda.device_count()
            if (self._device.index or 0) >= num_gpus:
                raise InputError(
                    f"device {device} does not exist: PyTorch finds {num_gpus} GPUs. "
                    "Check the driver, or use cpu."
                )
        try:
            self._allocate_zeros(1).exp().item()
        except RuntimeError as error:  # the GPU is out of memory, or this PyTorch build does not support it
            reason = str(error).splitlines()[0]
            raise InputError(f"device {device} is unusable: {reason}. Check the GPU, or use cpu.") from None
        self._max_block_elements = MAX_BLOCK_ELEMENTS[self._device.type]
        self._tensor_cache: dict[int, Tensor] = {}
        self._lock = threading.Lock()

    def compute_gmm_log_likelihoods(self, frames: Float32, projection: Projection) -> Float32:
        log_likelihoods = np.empty((len(frames), 1), np.float32)
        for block, _, scores in self._score_blocks(frames, projection):
            log_likelihoods[block, 0] = scores.logsumexp(1).numpy(force=True)
        return log_likelihoods

    def accumulate_posterior_sums(
        self, frames: Float32, projection: Projection, frame_weights: Float32
    ) -> tuple[Float64, float]:
        totals = self._allocate_zeros(*projection.matrix.shape[::-1])
        log_likelihood = self._allocate_zeros()
        for block, expanded, scores in self._score_blocks(frames, projection):
            max_scores = scores.amax(1, keepdim=True)
            weights = self._to_device(frame_weights[block])[:, None]
            scores.sub_(max_scores)
            likelihoods = torch.threshold_(scores, float(LOG_PRUNE_THRESHOLD), -torch.inf).exp_()
            normalizers = likelihoods.sum(1, keepdim=True)
            log_likelihood += (weights * (max_scores + normalizers.log())).sum(dtype=torch.float64)
            expanded *= weights / normalizers
            for start in range(0, len(expanded), FLUSH_FRAMES):
                chunk = slice(start, start + FLUSH_FRAMES)
                totals += likelihoods[chunk].T @ expanded[chunk]
        return totals.numpy(force=True), float(log_likelihood)

    def accumulate_assigned_sums(
        self, frames: Float32, projection: Projection, assignments: Int32
    ) -> Float64:
        totals = self._allocate_zeros(*projection.matrix.shape[::-1])
        for block in self._iterate_blocks(len(frames), totals.shape[1]):
            expanded = self._expand_frames(frames[block], projection).double()
            # Unlike index_add_, index_put_ is deterministic on a GPU.
            totals.index_put_((self._to_device(assignments[block]),), expanded, accumulate=True)
        return totals.numpy(force=True)

    def select_top_components(
        self, frames: Float32, projection: Projection, top_c: int
    ) -> tuple[Int32, Float32]:
        indices = np.empty((len(frames), top_c), np.int32)
        values = np.empty((len(frames), top_c), np.float32)
        for block, _, scores in self._score_blocks(frames, projection):
            top_scores, top_indices = scores.topk(top_c)
            values[block] = top_scores.numpy(force=True)
            indices[block] = top_indices.numpy(force=True)
        return indices, values

    def compute_adapted_log_likelihoods(
        self,
        expanded: Float32,
        component_indices: Int32,
        scores: Float32,
        parameter_offsets: Float32,
        model_indices: Int32,
    ) -> Float32:
        num_frames, top_c = component_indices.shape
        offset_dim = parameter_offsets.shape[2]
        offsets = self._get_cached_tensor(parameter_offsets)
        log_likelihoods = np.empty((len(model_indices), num_frames), np.float32)
        for frame_block in self._iterate_blocks(num_frames, top_c * offset_dim):
            components = self._to_device(component_indices[frame_block])
            background_scores = self._to_device(scores[frame_block])
            block_expanded = self._to_device(expanded[frame_block, None, :offset_dim])
            for model_block in self._iterate_blocks(len(model_indices), components.numel() * offset_dim):
                models = self._to_device(model_indices[model_block])[:, None, None]
                score_changes = offsets[models, components].mul_(block_expanded).sum(3)
                adapted_scores = background_scores + score_changes
                log_likelihoods[model_block, frame_block] = adapted_scores.logsumexp(2).numpy(force=True)
        return log_likelihoods

    def _score_blocks(
        self, frames: Float32, projection: Projection
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield each block's slice of `frames`, its expansion [1, z, z²] and its component scores.

        The expanded square suffers catastrophic cancellation in TF32 or bfloat16. If the application allows
        those for float32 matrix products, the products are computed in float64.
        """
        backend: Any = torch.backends.cuda if self._device.type == "cuda" else torch.backends.mkldnn
        dtype = torch.float32 if backend.matmul.fp32_precision in ("none", "ieee") else torch.float64
        matrix = self._get_cached_tensor(projection.matrix).to(dtype)
        for block in self._iterate_blocks(len(frames), max(matrix.shape)):
            expanded = self._expand_frames(frames[block], projection).to(dtype)
            yield block, expanded, expanded[:, : len(matrix)] @ matrix

    def _expand_frames(self, frames: Float32, projection: Projection) -> Tensor:
        center = self._get_cached_tensor(projection.center)
        scale = self._get_cached_tensor(projection.scale)
        z = (self._to_device(frames) - center) * scale
        z = z.clamp(-float(MAX_Z_SCORE), float(MAX_Z_SCORE))
        return torch.cat([torch.ones_like(z[:, :1]), z, z * z], 1)

    def _iterate_blocks(self, num_rows: int, elements_per_row: int) -> Iterator[slice]:
        block_size = max(self._max_block_elements // elements_per_row, 1)
        return (slice(start, start + block_size) for start in range(0, num_rows, block_size))

    def _allocate_zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=self._device)

    def _to_device(self, array: NDArray[Any]) -> Tensor:
        dtype = torch.int64 if array.dtype.kind == "i" else None
        return torch.tensor(array, dtype=dtype, device=self._device)

    def _get_cached_tensor(self, array: NDArray[Any]) -> Tensor:
        """Return the device copy of an immutable model array. It is cached until `array` is freed."""
        key = id(array)
        with self._lock:
            if key not in self._tensor_cache:
                self._tensor_cache[key] = self._to_device(array)
                weakref.finalize(array, self._tensor_cache.pop, key)
            return self._tensor_cache[key]
