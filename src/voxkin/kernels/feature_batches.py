"""Front-end kernels that loop over many recordings, whose frames are concatenated.

`frame_starts`, (recordings + 1,), holds the first frame of each recording, and then the frame count. Each
recording gets its own matrix products, so its rounding does not depend on its neighbors.
"""

import numpy as np

from voxkin.arrays import Float32, Int64, Mask
from voxkin.kernels.jit import compile_kernel
from voxkin.kernels.spectrum import append_deltas
from voxkin.kernels.speech_segments import VadParameters, detect_speech_frames


@compile_kernel
def detect_batch_speech(
    energies: Float32, power: Float32, frame_starts: Int64, parameters: VadParameters
) -> Mask:
    """Return `detect_speech_frames` of each recording, concatenated."""
    speech_mask = np.empty(len(power), np.bool_)
    for index in range(len(frame_starts) - 1):
        start = frame_starts[index]
        stop = frame_starts[index + 1]
        recording_mask = detect_speech_frames(energies[start:stop], power[start:stop], parameters)
        for t in range(stop - start):
            speech_mask[start + t] = recording_mask[t]
    return speech_mask


@compile_kernel
def build_batch_features(
    log_energies: Float32,
    speech_mask: Mask,
    frame_starts: Int64,
    dct_matrix: Float32,
    delta_window: int,
    normalized_column_count: int,
    out: Float32,
) -> None:
    """Write the cepstra and deltas of the speech frames to `out`, (speech frames, dimensions).

    The first `normalized_column_count` columns get cepstral mean normalization within each recording.
    """
    num_ceps = dct_matrix.shape[1]
    row = 0
    for index in range(len(frame_starts) - 1):
        start = frame_starts[index]
        stop = frame_starts[index + 1]
        cepstra = np.dot(log_energies[start:stop], dct_matrix)
        frames = np.empty((stop - start, out.shape[1]), np.float32)
        sums = np.zeros(num_ceps)
        speech_count = 0
        for t in range(stop - start):
            for d in range(num_ceps):
                frames[t, d] = cepstra[t, d]
            if speech_mask[start + t]:
                speech_count += 1
                for d in range(num_ceps):
                    sums[d] += cepstra[t, d]
        append_deltas(frames, num_ceps, delta_window)
        means = np.zeros(out.shape[1], np.float32)
        for d in range(normalized_column_count):
            means[d] = sums[d] / max(speech_count, 1)
        for t in range(stop - start):
            if speech_mask[start + t]:
                for d in range(out.shape[1]):
                    out[row, d] = frames[t, d] - means[d]
                row += 1
