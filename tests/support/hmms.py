"""Random HMMs, and frames sampled from them."""

import numpy as np

from tests.support.reference import create_random_bank
from voxkin.models.graph import START, GraphBuilder
from voxkin.models.hmm import Hmm


def create_random_hmm(rng, num_states, num_components=3, dimensions=4):
    bank = create_random_bank(rng, num_components, dimensions, num_states)
    return Hmm(bank, rng.uniform(0.3, 0.9, num_states))


def build_linear_graph(states):
    builder = GraphBuilder()
    last_node = builder.add_unit(states, [START])
    return builder.build_graph([last_node])


def sample_utterance(rng, hmm, states):
    """Sample the frames of one left-to-right pass through `states`."""
    durations = rng.geometric(1 - hmm.self_loop_probabilities[states])
    frame_states = np.repeat(states, durations)
    components = [rng.choice(hmm.bank.num_components, p=hmm.bank.weights[state]) for state in frame_states]
    means = hmm.bank.means[frame_states, components]
    variances = hmm.bank.variances[frame_states, components]
    return rng.normal(means, np.sqrt(variances)).astype(np.float32)
