"""From samples to mel energies. Each SIMD lane has its own frame, so no frame depends on its neighbors.

Shapes: N is the FFT size. The real FFT is a complex one of N / 2 points, whose parts are adjacent samples.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxkin.arrays import Float32, Float64, Int64
from voxkin.kernels.complex_vectors import (
    LANES,
    VECTOR_FLOATS,
    conjugate_vector,
    load_vector,
    square_parts,
    store_vector,
    transpose_block,
)
from voxkin.kernels.jit import compile_helper, compile_kernel

MINUS_I = np.complex64(-1j)
CACHE_LINE_BYTES = 64


class FilterbankTables(NamedTuple):
    window: Float32  # (frame samples,)
    pre_emphasis: np.float32
    twiddles: NDArray[np.complex64]  # (N,): exp(−2πik / N)
    bit_reversal: Int64  # (N / 2 + 1,): where the complex FFT leaves each bin; the last is the first again
    band_bins: Int64  # (bands, 2): the start and stop of each filter's nonzero weights
    weights: Float32  # (bands, N / 2)


def prepare_tables(window: Float32, pre_emphasis: float, filters: Float32) -> FilterbankTables:
    """`filters` is (N / 2, bands), and applies to the power spectrum. N is a power of 2, at least 8."""
    bin_count = len(filters)
    bit_reversal = np.zeros(1, np.int64)
    while len(bit_reversal) < bin_count:
        bit_reversal = np.concatenate([2 * bit_reversal, 2 * bit_reversal + 1])
    is_nonzero = filters != 0
    angles: Float64 = np.pi * np.arange(2 * bin_count) / bin_count
    return FilterbankTables(
        window,
        np.float32(pre_emphasis),
        np.exp(-1j * angles).astype(np.complex64),
        np.append(bit_reversal, 0),
        np.column_stack([is_nonzero.argmax(axis=0), bin_count - is_nonzero[::-1].argmax(axis=0)]),
        np.ascontiguousarray(filters.T / 4, np.float32),  # `_compute_powers` doubles the amplitudes
    )


def fill_mel_energies(samples: Float32, offsets: Int64, tables: FilterbankTables, out: Float32) -> None:
    """Write the energies of the frames that start at `offsets` in `samples` to `out`, (frames, bands)."""
    bin_count = tables.weights.shape[1]
    # The padding keeps the rows of `frames` in different cache sets.
    frame_floats = 2 * bin_count + VECTOR_FLOATS
    sizes = [LANES * frame_floats, bin_count * VECTOR_FLOATS, (bin_count + 1) * VECTOR_FLOATS]
    memory = np.zeros(sum(sizes) + VECTOR_FLOATS, np.float32)
    aligned = memory[-memory.ctypes.data % CACHE_LINE_BYTES // memory.itemsize :]
    frames = aligned[: sizes[0]].reshape(LANES, -1)
    spectra = aligned[sizes[0] :][: sizes[1]]
    powers = aligned[sizes[0] + sizes[1] :][: sizes[2]]
    _fill_mel_energies(samples, offsets, tables, frames, spectra, powers, out)


@compile_helper
def _apply_window(frame: Float32, window: Float32, pre_emphasis: np.float32, out: Float32) -> None:
    """Remove the DC offset, and apply the pre-emphasis and the window. The rest of `out` is not written."""
    total = 0.0  # in float32, the rounding error of a large DC offset would leak into the lowest band
    for n in range(len(window)):
        total += frame[n]
    offset = np.float32(total / len(window) * (1.0 - pre_emphasis))
    out[0] = (frame[0] - pre_emphasis * frame[0] - offset) * window[0]
    for n in range(len(window) - 1):
        out[n + 1] = (frame[n + 1] - pre_emphasis * frame[n] - offset) * window[n + 1]


@compile_helper
def _run_complex_fft(values: Float32, twiddles: NDArray[np.complex64]) -> None:
    """Transform N / 2 vectors in place, by radix-4 decimation in frequency, into bit-reversed order."""
    point_count = len(twiddles) // 2
    size = point_count
    while size >= 4:
        quarter = size // 4
        for j in range(quarter):
            step = j * (len(twiddles) // size)
            first_twiddle = twiddles[step]
            second_twiddle = twiddles[2 * step]
            third_twiddle = twiddles[3 * step]
            row = j
            while row < point_count:
                a = load_vector(values, row)
                b = load_vector(values, row + quarter)
                c = load_vector(values, row + 2 * quarter)
                d = load_vector(values, row + 3 * quarter)
                even_sum = a + c
                odd_sum = b + d
                even_difference = a - c
                odd_difference = (b - d) * MINUS_I
                store_vector(values, row, even_sum + odd_sum)
                store_vector(values, row + quarter, (even_sum - odd_sum) * second_twiddle)
                store_vector(values, row + 2 * quarter, (even_difference + odd_difference) * first_twiddle)
                store_vector(values, row + 3 * quarter, (even_difference - odd_difference) * third_twiddle)
                row += size
        size = quarter
    for pair in range(point_count // 2 if size == 2 else 0):
        a = load_vector(values, 2 * pair)
        b = load_vector(values, 2 * pair + 1)
        store_vector(values, 2 * pair, a + b)
        store_vector(values, 2 * pair + 1, a - b)


@compile_helper
def _compute_powers(
    spectra: Float32, twiddles: NDArray[np.complex64], bit_reversal: Int64, out: Float32
) -> None:
    """Write the squared parts of twice the real FFT to `out`, which has N / 2 + 1 vectors."""
    point_count = len(twiddles) // 2
    for k in range(point_count // 2 + 1):
        value = load_vector(spectra, bit_reversal[k])
        mirror = conjugate_vector(load_vector(spectra, bit_reversal[point_count - k]))
        even_part = value + mirror
        odd_part = (value - mirror) * MINUS_I * twiddles[k]
        store_vector(out, point_count - k, square_parts(even_part - odd_part))
        store_vector(out, k, square_parts(even_part + odd_part))


@compile_kernel
def _fill_mel_energies(
    samples: Float32,
    offsets: Int64,
    tables: FilterbankTables,
    frames: Float32,
    spectra: Float32,
    powers: Float32,
    out: Float32,
) -> None:
    window, pre_emphasis, twiddles, bit_reversal, band_bins, weights = tables
    for start in range(0, len(offsets), LANES):
        lane_count = min(LANES, len(offsets) - start)
        for lane in range(lane_count):
            _apply_window(samples[offsets[start + lane] :], window, pre_emphasis, frames[lane])
        for block in range(len(twiddles) // LANES):
            transpose_block(frames, frames.shape[1] // LANES, block, spectra)
        _run_complex_fft(spectra, twiddles)
        _compute_powers(spectra, twiddles, bit_reversal, powers)
        for band in range(len(weights)):
            first_bin = band_bins[band, 0]
            total = load_vector(powers, first_bin) * weights[band, first_bin]
            for k in range(first_bin + 1, band_bins[band, 1]):
                total = total + load_vector(powers, k) * weights[band, k]
            store_vector(spectra, 0, total)
            for lane in range(lane_count):
                out[start + lane, band] = spectra[lane] + spectra[LANES + lane]
