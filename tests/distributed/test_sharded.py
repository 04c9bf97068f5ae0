import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from voxkin.distributed.sharded import ShardedDataset
from voxkin.distributed.spool import spool_frames
from voxkin.models.frame_set import FrameSet


@pytest.mark.parametrize("seed", range(8))
def test_frame_set_random_lengths_matches_concatenated_array(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.choice([0, 1, 7, 9000, 40_000], 9)
    utterances = [rng.normal(9, 2, (length, 3)).astype("f4") for length in lengths]
    frame_set = FrameSet(utterances)
    all_frames = np.concatenate(utterances)

    indices = np.sort(rng.integers(len(all_frames), size=20))
    assert_array_equal(frame_set.select_frames(indices), all_frames[indices])
    stride = seed % 5 + 1
    total = frame_set.map_reduce(lambda chunk: chunk.sum(axis=0, dtype="f8"), np.zeros(3), stride)
    assert_allclose(total, all_frames[::stride].sum(axis=0, dtype="f8"), rtol=1e-12)
    expected_moments = [all_frames.mean(axis=0, dtype="f8"), all_frames.var(axis=0, dtype="f8")]
    assert_allclose(frame_set.moments, expected_moments)


def test_sample_items_periodic_data_covers_every_phase():
    items = ShardedDataset.from_items(range(6000), [10] * 6000)
    selected_indices = np.array(list(items.sample_items(10_000).map_items(int)))
    assert_allclose(np.bincount(selected_indices % 6), 1000 / 6, rtol=0.05)
    assert len(items.sample_items(60_000)) == 6000


def test_spool_frames_interleaved_speakers_concatenates_each_speaker(tmp_path):
    rng = np.random.default_rng(0)
    speaker_indices = np.array([0, 1, 0, 2, 1])
    lengths = np.array([3, 1, 4, 2, 5])
    utterances = [rng.normal(size=(length, 3)).astype("f2") for length in lengths]
    with (tmp_path / "spool").open("w+b") as file:
        for speaker_index, actual in enumerate(spool_frames(file, utterances, speaker_indices, lengths, 3)):
            utterance_indices = np.flatnonzero(speaker_indices == speaker_index)
            expected = np.concatenate([utterances[index] for index in utterance_indices])
            assert len(actual) == len(expected)
            assert_array_equal(actual[1:99], expected[1:])
