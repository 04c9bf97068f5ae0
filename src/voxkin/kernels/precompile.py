"""Filling Numba's cache from two processes, because it compiles on one core in each.

As a program, this compiles the kernels of enrollment. The demo's own process compiles those of scoring and
of the front end. The two shares take about the same time.
"""

import gc

import numpy as np

from voxkin.kernels import code_alignment, gaussians, spectrum, trellis
from voxkin.kernels.blas import preload_blas

FRAMES = np.zeros((1, 1), np.float32)
ONES = np.ones(1, np.float32)
INDICES = np.zeros(1, np.int32)
COEFFICIENTS = np.zeros((1, 1, 3), np.float32)
PROJECTION = gaussians.Projection(ONES, ONES, np.zeros((3, 1), np.float32))


def compile_enrollment_kernels() -> None:
    """Call the kernels on one frame."""
    mask = np.ones(1, bool)
    model = trellis.AcousticModel(PROJECTION, COEFFICIENTS, np.zeros(1), np.zeros(1), FRAMES)
    topology = trellis.Topology(INDICES, mask, np.zeros(2, np.int32), INDICES, ONES, INDICES, mask)
    trellis.compute_frames_to_end(topology.arc_starts, INDICES, mask)
    gaussians.select_top_components(FRAMES, PROJECTION, 1)
    gaussians.accumulate_posterior_sums(FRAMES, PROJECTION, ONES)
    trellis.run_forward_backward(FRAMES, model, topology, 1.0, 1)
    search = trellis.ForwardPass(1, topology, 1.0, 1)
    search.add_frames(FRAMES, model)
    search.find_best_path()


def compile_scoring_kernels() -> None:
    expanded = gaussians.expand_frames(FRAMES, PROJECTION)
    gaussians.compute_adapted_log_likelihoods(expanded, INDICES[None], FRAMES, COEFFICIENTS, INDICES)
    spectrum.append_deltas(FRAMES, 1, 1)
    codes = np.zeros((2, 2), np.uint64)
    code_alignment.score_matching_runs(codes, np.ones(2, bool), codes, 1, 0, 0)


if __name__ == "__main__":
    gc.disable()
    preload_blas()
    compile_enrollment_kernels()
