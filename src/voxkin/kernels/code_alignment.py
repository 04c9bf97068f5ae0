"""Local alignment of two sequences of 128-bit codes, by Hamming distance."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from voxkin.arrays import Int32, Mask
from voxkin.kernels.jit import compile_kernel

NO_RUN = -(1 << 30)


def _count_bits(_typing: Any, value: Any) -> Any:
    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.uint64), generate_code


count_bits: Any = intrinsic(_count_bits)


def score_matching_runs(
    test_codes: NDArray[np.uint64],
    test_mask: Mask,
    reference_codes: NDArray[np.uint64],
    stride: int,
    neutral_distance: int,
    run_penalty: int,
) -> int:
    """Return the highest total score of any runs that do not overlap in the test, or 0 if none pays off.

    This is Smith-Waterman without gaps, and with any number of runs in any order. A run pairs every
    `stride`-th test frame with consecutive reference codes. It costs `run_penalty`, and each pair in
    `test_mask` scores `neutral_distance` minus its Hamming distance. `test_codes` has shape (frames, 2), and
    `reference_codes` has shape (2, codes).
    """
    step_count = len(test_codes) // stride + 1
    # One score for each diagonal, so that a run stays at its index and the inner loop vectorizes.
    run_scores = np.full((stride, step_count + reference_codes.shape[1]), NO_RUN, np.int32)
    best_scores = np.zeros(
        len(test_codes) + stride, np.int32
    )  # of the frames up to `stride` before the index
    _extend_runs(
        test_codes, test_mask, reference_codes, neutral_distance, run_penalty, run_scores, best_scores
    )
    return int(best_scores[-1])


@compile_kernel
def _extend_runs(
    test_codes: NDArray[np.uint64],
    test_mask: Mask,
    reference_codes: NDArray[np.uint64],
    neutral_distance: int,
    run_penalty: int,
    run_scores: Int32,
    best_scores: Int32,
) -> None:
    frame_count = len(test_codes)
    reference_count = reference_codes.shape[1]
    stride = len(run_scores)
    step_count = run_scores.shape[1] - reference_count
    low_words = reference_codes[0]
    high_words = reference_codes[1]
    for frame in range(frame_count):
        best_score = best_scores[frame + stride - 1]
        if test_mask[frame]:
            start_score = np.int32(best_scores[frame] - run_penalty)
            scores = run_scores[frame % stride, step_count - frame // stride :]
            low_word = test_codes[frame, 0]
            high_word = test_codes[frame, 1]
            for index in range(reference_count):
                distance = count_bits(low_word ^ low_words[index]) + count_bits(high_word ^ high_words[index])
                score = np.int32(max(scores[index], start_score) + neutral_distance - distance)
                scores[index] = score
                best_score = max(best_score, score)
        best_scores[frame + stride] = best_score
