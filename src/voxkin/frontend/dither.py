"""Replacing the dither in a noise gate's pauses with digital silence.

Otherwise the VAD keeps some of it, and it makes the features of any two gated recordings similar.
Scaling the samples does not change the result, unless it moves them off the 16-bit values.
"""

from typing import NamedTuple

import numpy as np

from voxkin.arrays import Float32, Float64, Mask
from voxkin.frontend.audio import Audio
from voxkin.frontend.mfcc import FULL_SCALE
from voxkin.kernels.block_statistics import COLUMN_COUNT, fill_block_statistics

BLOCKS_PER_SECOND = 100
MIN_PAUSE_BLOCKS = 3
PEAK_RANK = 10  # the peak and the floor each last at least this many blocks
FLOOR_RANK = 5
DITHER_RANGE_DB = 5  # above the floor
# From the peak to the floor. Less depth suffices if the pauses have only the smallest 16-bit values.
MIN_DEPTH_DB = 60
MIN_QUANTIZED_DEPTH_DB = 35
DITHER_RMS_RANGE_LSB = (0.1, 2)
MAX_ROUNDING_ERROR_LSB = 0.01  # admits a full scale of 32,767
# A gate closes abruptly or leaves white noise. In a room, reverberation decays gradually into low-pass noise.
MIN_GATE_STEP_DB = 15
MAX_WHITE_CORRELATION = 0.15  # of adjacent samples; it is negative for noise-shaped dither


class BlockStatistics(NamedTuple):
    """The columns of `fill_block_statistics`, each (blocks,)."""

    minima: Float64
    maxima: Float64
    means: Float64
    powers: Float64
    lag_products: Float64
    rounding_errors: Float64

    @classmethod
    def from_rows(cls, rows: Float64) -> "BlockStatistics":
        return cls(*rows.reshape(-1, COLUMN_COUNT).T)

    def select_blocks(self, selection: Mask | slice) -> "BlockStatistics":
        return BlockStatistics(*(column[selection] for column in self))


class Gate(NamedTuple):
    is_pause: Mask  # (blocks,), including any partial last block
    block_size: int
    offset: np.float32  # the mean of the pauses

    def silence_pauses(self, samples: Float32, first_sample: int = 0) -> Float32:
        """Return a copy of `samples`, which start at `first_sample`, a multiple of `block_size`."""
        is_pause = self.is_pause[first_sample // self.block_size :][: len(samples) // self.block_size + 1]
        return np.where(is_pause.repeat(self.block_size)[: len(samples)], self.offset, samples)


def remove_gate_dither(audio: Audio) -> Audio:
    """Return mono `audio` with any gated pauses set to their mean, or else `audio` itself."""
    statistics = BlockStatistics.from_rows(compute_block_rows(audio.samples, audio.rate))
    gate = find_gate(statistics, audio.sample_count, audio.rate)
    return Audio(gate.silence_pauses(audio.samples), audio.rate) if gate else audio


def get_block_size(sample_rate: int) -> int:
    return sample_rate // BLOCKS_PER_SECOND


def compute_block_rows(samples: Float32, sample_rate: int) -> Float64:
    """Return the input of `BlockStatistics.from_rows` for mono `samples`, (blocks, columns)."""
    block_size = get_block_size(sample_rate)
    rows = np.empty((-(-len(samples) // block_size), COLUMN_COUNT))
    fill_block_statistics(np.ascontiguousarray(samples), block_size, float(FULL_SCALE), rows)
    return rows


def find_gate(statistics: BlockStatistics, sample_count: int, sample_rate: int) -> Gate | None:
    """Return the pauses of a recording that contain only dither, or None if it has none."""
    block_size = get_block_size(sample_rate)
    whole_blocks = statistics.select_blocks(slice(sample_count // block_size))
    is_pause = _find_gated_blocks(whole_blocks, block_size)
    if not is_pause.any():
        return None
    pauses = whole_blocks.select_blocks(is_pause)
    if sample_count % block_size:
        tail_range = statistics.maxima[-1] - statistics.minima[-1]
        is_quiet_tail = tail_range <= pauses.maxima.max() - pauses.minima.min()
        is_pause = np.append(is_pause, is_pause[-1] and is_quiet_tail)
    return Gate(is_pause, block_size, np.float32(pauses.means.mean()))


def _find_gated_blocks(blocks: BlockStatistics, block_size: int) -> Mask:
    """Return which of `blocks` are in a pause that contains only dither."""
    power = blocks.powers.astype(np.float32)
    no_blocks = np.zeros(len(power), bool)
    is_nonzero = power > 0
    levels_db = 10 * np.log10(power + np.finfo(np.float32).tiny)
    sorted_db = np.sort(levels_db[is_nonzero])
    if len(sorted_db) < PEAK_RANK + FLOOR_RANK:
        return no_blocks
    floor_db = sorted_db[FLOOR_RANK]
    depth_db = sorted_db[-PEAK_RANK] - floor_db
    if depth_db < MIN_QUANTIZED_DEPTH_DB:
        return no_blocks

    is_quiet = is_nonzero & (levels_db < floor_db + DITHER_RANGE_DB)
    runs = np.flatnonzero(np.diff(is_quiet, prepend=False, append=False)).reshape(-1, 2)
    runs = runs[runs[:, 1] - runs[:, 0] >= MIN_PAUSE_BLOCKS]
    is_pause = no_blocks.copy()
    for start, stop in runs.tolist():
        is_pause[start:stop] = True
    pauses = blocks.select_blocks(is_pause)
    if not is_pause.any() or not (depth_db > MIN_DEPTH_DB or _is_16_bit_dither(pauses, block_size)):
        return no_blocks

    # The block next to a pause may be partly gated, so the step is measured at the one before it.
    starts = runs[runs[:, 0] >= 2, 0]
    has_gate_step = len(starts) > 0 and np.median(levels_db[starts - 2]) > floor_db + MIN_GATE_STEP_DB
    is_white = pauses.lag_products.sum() < MAX_WHITE_CORRELATION * pauses.powers.sum()
    return is_pause if has_gate_step or is_white else no_blocks


def _is_16_bit_dither(pauses: BlockStatistics, block_size: int) -> bool:
    rms_lsb = FULL_SCALE * np.sqrt(pauses.powers.mean() / block_size + pauses.means.var())
    min_rms, max_rms = DITHER_RMS_RANGE_LSB
    return bool(min_rms < rms_lsb < max_rms and pauses.rounding_errors.max() < MAX_ROUNDING_ERROR_LSB)
