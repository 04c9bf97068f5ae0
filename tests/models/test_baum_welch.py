import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.hmms import build_linear_graph, create_random_hmm, sample_utterance
from tests.support.reference import create_random_bank
from voxkin import Workers
from voxkin.distributed.sharded import ShardedDataset
from voxkin.models.bank import GaussianBank
from voxkin.models.baum_welch import BaumWelchConfig, reestimate, run_e_step, split_mixtures, train_hmm
from voxkin.models.hmm import Hmm


def sample_transcribed_utterances(rng, hmm, num_utterances):
    """Each utterance is a random permutation of three units with two states each."""
    state_sequences = [
        np.concatenate([[2 * unit, 2 * unit + 1] for unit in rng.permutation(3)])
        for _ in range(num_utterances)
    ]
    return [
        (sample_utterance(rng, hmm, states), build_linear_graph(states.tolist()))
        for states in state_sequences
    ]


def compute_state_means(bank):
    return (bank.weights[..., None] * bank.means).sum(axis=1)


@pytest.mark.parametrize("method", ["baum-welch", "viterbi"])
@pytest.mark.parametrize("seed", range(4))
def test_reestimate_never_decreases_log_likelihood(method, seed):
    rng = np.random.default_rng(seed)
    utterances = sample_transcribed_utterances(rng, create_random_hmm(rng, 6), 30)
    hmm = create_random_hmm(rng, 7)
    history = []
    for _ in range(15):
        stats = run_e_step(hmm, utterances, BaumWelchConfig(method=method, beam=1e6))
        history.append(stats.gmm_stats.log_likelihood)
        hmm = reestimate(hmm, stats, np.full(4, 0.01), min_frames=5)
    assert np.diff(history).min() > -0.02  # allows for float32 rounding, on totals in the thousands
    assert history[-1] > history[0] + 100


@pytest.mark.parametrize("method", ["baum-welch", "viterbi"])
def test_train_hmm_recovers_true_model_and_does_not_split_unused_state(method):
    rng = np.random.default_rng(1)
    bank = create_random_bank(rng, 1, 8, 6)
    true_hmm = Hmm(GaussianBank(bank.weights, 2 * bank.means, bank.variances), rng.uniform(0.6, 0.85, 6))
    utterances = sample_transcribed_utterances(rng, true_hmm, 400)
    lengths = [len(frames) for frames, _ in utterances]
    config = BaumWelchConfig(mixtures=5, method=method, flat_iterations=25)

    serial = train_hmm(ShardedDataset.from_items(utterances, lengths, Workers(1)), 7, config).hmm
    parallel = train_hmm(ShardedDataset.from_items(utterances, lengths, Workers(3)), 7, config).hmm
    assert serial.bank.num_components == 5
    assert_allclose(compute_state_means(serial.bank)[:6], true_hmm.bank.means[:, 0], atol=0.2)
    # Only each unit's first state, because an utterance's last state has no exit transition.
    assert_allclose(serial.self_loop_probabilities[:6:2], true_hmm.self_loop_probabilities[::2], atol=0.05)
    assert_array_equal(serial.bank.weights[6], [1, 0, 0, 0, 0])
    assert_array_equal(serial.bank.means, parallel.bank.means)


@pytest.mark.parametrize("num_components", [1, 2, 7, 80])
def test_split_mixtures_preserves_state_means(num_components):
    bank = create_random_bank(np.random.default_rng(0), 1, 3, 2)
    split_bank = split_mixtures(bank, num_components, np.array([1e6, 100]), 10)
    assert_allclose(compute_state_means(split_bank), bank.means[:, 0])
    assert (split_bank.weights > 0).sum(axis=1).tolist() == [num_components, min(num_components, 4)]
