"""Viterbi and forward-backward search through graphs."""

import itertools

import numpy as np
import pytest
from hmmlearn.hmm import GMMHMM
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax

from tests.support.hmms import build_linear_graph, create_random_hmm, sample_utterance
from tests.support.reference import compute_component_scores, create_random_bank
from voxkin.models.bank import GaussianBank
from voxkin.models.graph import START, GraphBuilder
from voxkin.models.hmm import Hmm, collect_hmm_statistics, decode_emissions, viterbi
from voxkin.models.likelihood import compute_marginal_log_likelihoods, select_state_components, shift_from


@pytest.mark.parametrize("seed", range(5))
def test_search_on_fully_connected_graph_matches_hmmlearn(seed):
    rng = np.random.default_rng(seed)
    num_states = 5
    hmm = create_random_hmm(rng, num_states)
    start_probabilities = rng.dirichlet(np.ones(num_states))
    exit_probabilities = rng.uniform(0.1, 1, (num_states, num_states)) * (1 - np.eye(num_states))
    exit_probabilities /= exit_probabilities.sum(axis=1, keepdims=True)
    builder = GraphBuilder()
    for state in range(num_states):
        builder.add_unit([state], [START], cost=-np.log(start_probabilities[state]))
    for source, target in itertools.permutations(range(num_states), 2):
        builder.add_arcs([source], target, -np.log(exit_probabilities[source, target]))
    graph = builder.build_graph(range(num_states))
    frames = rng.normal(size=(70, 4)).astype(np.float32)

    self_loops = hmm.self_loop_probabilities
    reference = GMMHMM(num_states, n_mix=3, covariance_type="diag")
    reference.startprob_ = start_probabilities
    reference.transmat_ = np.diag(self_loops) + (1 - self_loops)[:, None] * exit_probabilities
    reference.weights_ = hmm.bank.weights
    reference.means_ = hmm.bank.means
    reference.covars_ = hmm.bank.variances
    best_log_likelihood, best_states = reference.decode(frames)
    total_log_likelihood, posteriors = reference.score_samples(frames)

    path = viterbi(hmm, graph, frames)
    assert_array_equal(path.nodes, best_states)
    assert path.cumulative_log_likelihoods[-1] == pytest.approx(best_log_likelihood, abs=2e-3)
    stats = collect_hmm_statistics(hmm, [(frames, graph)]).gmm_stats
    assert stats.log_likelihood == pytest.approx(total_log_likelihood, abs=2e-3)
    assert_allclose(stats.zeroth_order.sum(axis=1), posteriors.sum(axis=0), atol=5e-3)
    assert_allclose(stats.first_order.sum(axis=1), posteriors.T @ frames, atol=5e-3)


def build_branching_graph():
    """Optional state 0, one of two words, state 3 as a filler of 2 or 3 frames, and optional state 0."""
    builder = GraphBuilder()
    word_predecessors = [START, builder.add_unit([0], [START])]
    word_ends = [
        builder.add_unit([1, 2], word_predecessors),
        builder.add_unit([2], word_predecessors, cost=0.5),
    ]
    filler_end = builder.add_bounded_state(3, word_ends, 0, 2, 3)
    return builder.build_graph([filler_end, builder.add_unit([0], [filler_end])])


def enumerate_branching_paths(self_loops, num_frames):
    """Yield the states and the transition log-probability of every path through `build_branching_graph`."""
    words = [([1, 2], 0), ([2], 0.5)]
    for prefix, (word, cost), filler_frames, suffix in itertools.product([[], [0]], words, [2, 3], [[], [0]]):
        looping_states = prefix + word + suffix
        for durations in itertools.product(range(1, num_frames), repeat=len(looping_states)):
            if sum(durations) + filler_frames != num_frames:
                continue
            filler_start = sum(durations[: len(prefix + word)])
            states = np.insert(np.repeat(looping_states, durations), filler_start, [3] * filler_frames)
            log_self_loops = ((np.array(durations) - 1) * np.log(self_loops[looping_states])).sum()
            log_exits = np.log1p(-self_loops[prefix + word]).sum()
            yield states, log_self_loops + log_exits - cost


@pytest.mark.parametrize("seed", range(5))
def test_search_with_branches_and_bounded_filler_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    num_frames = 8
    hmm = create_random_hmm(rng, 4)
    frames = rng.normal(size=(num_frames, 4)).astype(np.float32)
    graph = build_branching_graph()

    scores = compute_component_scores(hmm.bank, frames)
    emissions = logsumexp(scores, axis=2)
    path_states = []
    path_log_likelihoods = []
    for states, log_transitions in enumerate_branching_paths(hmm.self_loop_probabilities, num_frames):
        path_states.append(states)
        path_log_likelihoods.append(log_transitions + emissions[range(num_frames), states].sum())
    expected_occupancy = np.zeros((4, 3))
    for path_posterior, states in zip(softmax(path_log_likelihoods), path_states, strict=True):
        component_posteriors = softmax(scores[range(num_frames), states], axis=1)
        np.add.at(expected_occupancy, states, path_posterior * component_posteriors)

    stats = collect_hmm_statistics(hmm, [(frames, graph)]).gmm_stats
    assert stats.log_likelihood == pytest.approx(logsumexp(path_log_likelihoods), abs=1e-3)
    assert_allclose(stats.zeroth_order, expected_occupancy, atol=2e-3)
    for path in (viterbi(hmm, graph, frames), decode_emissions(hmm, graph, emissions)):
        assert_array_equal(graph.topology.states[path.nodes], path_states[np.argmax(path_log_likelihoods)])
        assert path.cumulative_log_likelihoods[-1] == pytest.approx(max(path_log_likelihoods), abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_repeating_graph_matches_graph_with_explicit_loop_arcs(seed):
    rng = np.random.default_rng(seed)
    words = [([0, 1], 0), ([2], 1.5), ([3, 1, 4], 0.5)]
    hmm = create_random_hmm(rng, 5)
    frames = rng.normal(size=(60, 4)).astype(np.float32)
    builder = GraphBuilder()
    word_ends = [builder.add_unit(states, [START], cost=cost) for states, cost in words]
    repeating_graph = builder.build_graph(word_ends, repeats=True)
    for word_end, (states, cost) in zip(word_ends, words, strict=True):
        builder.add_arcs(word_ends, word_end + 1 - len(states), cost)
    explicit_graph = builder.build_graph(word_ends)

    actual_path = viterbi(hmm, repeating_graph, frames)
    expected_path = viterbi(hmm, explicit_graph, frames)
    assert_array_equal(actual_path.nodes, expected_path.nodes)
    assert_allclose(actual_path.cumulative_log_likelihoods, expected_path.cumulative_log_likelihoods)
    actual_stats = collect_hmm_statistics(hmm, [(frames, repeating_graph)])
    expected_stats = collect_hmm_statistics(hmm, [(frames, explicit_graph)])
    assert_allclose(actual_stats.gmm_stats.first_order, expected_stats.gmm_stats.first_order, atol=1e-4)
    assert_allclose(actual_stats.transition_counts, expected_stats.transition_counts, atol=1e-4)


def test_search_finds_path_at_any_beam_unless_frames_are_too_few():
    rng = np.random.default_rng(0)
    hmm = create_random_hmm(rng, 6)
    graph = build_linear_graph(list(range(6)) * 5)
    frames = 9 * rng.normal(size=(40, 4))
    assert graph.min_frames == 30
    for num_frames in (0, 1, 29):
        assert viterbi(hmm, graph, frames[:num_frames]) is None
        assert collect_hmm_statistics(hmm, [(frames[:num_frames], graph)]).gmm_stats.zeroth_order.sum() == 0
    assert viterbi(hmm, graph, frames, beam=0).nodes[-1] == 29


def test_viterbi_with_parameter_offsets_matches_adapted_hmm():
    rng = np.random.default_rng(0)
    hmm = create_random_hmm(rng, 4)
    other_bank = create_random_bank(rng, 3, 4, 4)
    graph = build_linear_graph(range(4))
    frames = sample_utterance(rng, hmm, np.arange(4))
    for adapted in (other_bank, GaussianBank(other_bank.weights, other_bank.means, hmm.bank.variances)):
        parameter_offsets = shift_from(hmm.bank, adapted)
        expected = viterbi(Hmm(adapted, hmm.self_loop_probabilities), graph, frames)
        actual = viterbi(hmm, graph, frames, shift=parameter_offsets)
        assert_allclose(actual.cumulative_log_likelihoods, expected.cumulative_log_likelihoods, atol=1e-3)
        selection = select_state_components(hmm.bank, frames, expected.nodes, 3)
        emissions = selection.compute_adapted_log_likelihoods(parameter_offsets[None])[0]
        assert_allclose(emissions, expected.emissions, atol=1e-3)


@pytest.mark.parametrize("variance_factor", [1, 1.5])
def test_marginal_log_likelihoods_match_lower_dimensional_bank(variance_factor):
    rng = np.random.default_rng(0)
    dimension_indices = np.int32([0, 3])
    bank = create_random_bank(rng, 3, 5, 4, offset=9)
    frames = rng.normal(9, 1, (20, 5)).astype(np.float32)
    means = bank.means + rng.normal(size=bank.means.shape)
    variances = variance_factor * bank.variances
    adapted = GaussianBank(bank.weights, means, variances)
    marginal = GaussianBank(bank.weights, means[..., dimension_indices], variances[..., dimension_indices])
    expected = logsumexp(compute_component_scores(marginal, frames[:, dimension_indices]), axis=2)
    actual = compute_marginal_log_likelihoods(bank, frames, dimension_indices, shift_from(bank, adapted))
    assert_allclose(actual, expected, atol=1e-3)


def decode_linear_graph_densely(emissions, self_loops, max_active):
    """Viterbi with a full table of backpointers, which keeps the `max_active` best nodes of each frame."""
    num_frames, num_nodes = emissions.shape
    scores = np.full(num_nodes, -np.inf)
    scores[0] = emissions[0, 0]
    has_advanced = np.zeros(emissions.shape, bool)
    for t in range(1, num_frames):
        stay_scores = scores + np.log(self_loops)
        advance_scores = np.append(-np.inf, (scores + np.log1p(-self_loops))[:-1])
        has_advanced[t] = advance_scores > stay_scores
        scores = np.maximum(stay_scores, advance_scores) + emissions[t]
        scores[: max(num_nodes - (num_frames - t), 0)] = -np.inf  # they cannot reach the end
        scores[scores < np.sort(scores)[-max_active]] = -np.inf
    nodes = [num_nodes - 1]
    for t in range(num_frames - 1, 0, -1):
        nodes.append(nodes[-1] - has_advanced[t, nodes[-1]])
    return nodes[::-1], scores[-1]


@pytest.mark.parametrize("max_active", [3, 50, 300])
def test_decode_emissions_more_tokens_than_capacity_matches_dense_search(monkeypatch, max_active):
    monkeypatch.setattr("voxkin.models.hmm.MAX_TOKENS", 0)
    monkeypatch.setattr("voxkin.models.hmm.MIN_ACTIVE_LIMIT", max_active)
    monkeypatch.setattr("voxkin.kernels.trellis.MAX_INITIAL_VITERBI_TOKENS", 100)
    rng = np.random.default_rng(max_active)
    hmm = create_random_hmm(rng, 20)
    states = rng.integers(1, 20, size=300).cumsum() % 20  # equal neighbors would tie
    emissions = rng.normal(size=(900, 20)).astype(np.float32)
    path = decode_emissions(hmm, build_linear_graph(states.tolist()), emissions)
    self_loops = hmm.self_loop_probabilities[states]
    nodes, score = decode_linear_graph_densely(emissions[:, states], self_loops, max_active)
    assert_array_equal(path.nodes, nodes)
    assert_array_equal(path.emissions, emissions[np.arange(900), states[nodes]])
    assert path.cumulative_log_likelihoods[-1] == pytest.approx(score)


@pytest.mark.parametrize("frame_count", [50, 121, 300])
def test_viterbi_on_two_cores_equals_serial_search(monkeypatch, frame_count):
    rng = np.random.default_rng(frame_count)
    hmm = create_random_hmm(rng, 4)
    graph = build_linear_graph(rng.integers(4, size=30).tolist())
    frames = rng.normal(size=(frame_count, hmm.bank.dimensions))
    expected = viterbi(hmm, graph, frames, 20)
    monkeypatch.setattr("voxkin.models.hmm.count_usable_cores", lambda: 2)
    monkeypatch.setattr("voxkin.models.hmm.can_use_all_cores", lambda: True)
    monkeypatch.setattr("voxkin.models.hmm.MIN_PARALLEL_FRAMES", 0)
    monkeypatch.setattr("voxkin.models.hmm.PARALLEL_BLOCK_FRAMES", 60)
    monkeypatch.setattr("voxkin.kernels.trellis.MAX_INITIAL_VITERBI_TOKENS", 50)
    actual = viterbi(hmm, graph, frames, 20)
    assert actual.nodes.tolist() == expected.nodes.tolist()
    assert_allclose(actual.cumulative_log_likelihoods, expected.cumulative_log_likelihoods, rtol=1e-6)
