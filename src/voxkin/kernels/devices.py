"""Selects the implementation of the Gaussian kernels: Numba on the CPU, or PyTorch on a GPU."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from typing import Protocol

from voxkin.arrays import Float32, Float64, Int32
from voxkin.errors import InputError
from voxkin.kernels import gaussians
from voxkin.kernels.gaussians import Projection


class GaussianKernels(Protocol):
    """The kernels that every device implements. `voxkin.kernels.gaussians` documents them."""

    def compute_gmm_log_likelihoods(self, frames: Float32, projection: Projection) -> Float32: ...

    def accumulate_posterior_sums(
        self, frames: Float32, projection: Projection, frame_weights: Float32
    ) -> tuple[Float64, float]: ...

    def accumulate_assigned_sums(
        self, frames: Float32, projection: Projection, assignments: Int32
    ) -> Float64: ...

    def select_top_components(
        self, frames: Float32, projection: Projection, top_c: int
    ) -> tuple[Int32, Float32]: ...

    def compute_adapted_log_likelihoods(
        self,
        expanded: Float32,
        component_indices: Int32,
        scores: Float32,
        parameter_offsets: Float32,
        model_indices: Int32,
    ) -> Float32: ...


_current_kernels: ContextVar[GaussianKernels] = ContextVar("kernels")


def get_device_kernels() -> GaussianKernels:
    """Return the kernels of the device that `use_device` set for this thread. The default is the CPU."""
    return _current_kernels.get(gaussians)


@contextmanager
def use_device(device: str) -> Iterator[None]:
    """Run this thread's Gaussian kernels on `device` inside the context."""
    token = _current_kernels.set(_load_kernels(device))
    try:
        yield
    finally:
        _current_kernels.reset(token)


def check_device(device: str) -> None:
    """Raise `InputError` if `device` is not available on this machine."""
    _load_kernels(device)


def check_device_name(device: str) -> None:
    """Raise `InputError` unless `device` is `cpu`, `cuda`, `cuda:N` or `torch-cpu` (PyTorch on the CPU)."""
    if not re.fullmatch(r"(torch-)?cpu|cuda(:(0|[1-9][0-9]?))?", device):
        raise InputError(f"unknown device {device!r}. Use cpu, cuda or cuda:N.")


@cache
def _load_kernels(device: str) -> GaussianKernels:
    if device == "cpu":
        return gaussians
    check_device_name(device)
    if not find_spec("torch"):
        raise InputError(f"device {device} requires PyTorch. Install Voxkin with the extra [gpu].")
    from voxkin.kernels.gaussians_torch import TorchKernels  # importing PyTorch is slow

    return TorchKernels(device.removeprefix("torch-"))
