"""The rearrangement (im2col) that turns a 2-D convolution into one matrix product."""

import numpy as np

from voxkin.arrays import Float32


def extract_patches(inputs: Float32, kernel_size: tuple[int, int], stride: tuple[int, int]) -> Float32:
    """Return the patches of zero-padded `inputs`, (frames, bands, channels), for an odd `kernel_size`.

    The result is (output frames, output bands, patch size), and a patch is ordered by time, frequency and
    channel. `kernel_size` and `stride` are (frames, bands).
    """
    frame_count, band_count, channel_count = inputs.shape
    kernel_frames, kernel_bands = kernel_size
    padded_shape = (frame_count + kernel_frames - 1, band_count + kernel_bands - 1, channel_count)
    padded = np.zeros(padded_shape, np.float32)
    padded[kernel_frames // 2 :, kernel_bands // 2 :][:frame_count, :band_count] = inputs
    output_shape = ((frame_count - 1) // stride[0] + 1, (band_count - 1) // stride[1] + 1)
    frame_bytes, band_bytes, _ = padded.strides
    # Each row of a patch is one opaque item, so that NumPy copies it at once and not float by float.
    patch_rows: np.ndarray = np.ndarray(
        (*output_shape, kernel_frames),
        np.dtype((np.void, kernel_bands * band_bytes)),
        buffer=padded,
        strides=(stride[0] * frame_bytes, stride[1] * band_bytes, frame_bytes),
    )
    return patch_rows.copy().view(np.float32)
