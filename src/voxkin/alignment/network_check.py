"""The English prompt check with the built-in phone network. It does not depend on the speaker."""

import hashlib

import numpy as np

from voxkin.alignment.aligner import Aligner
from voxkin.alignment.graph import AlignmentGraph
from voxkin.alignment.phone_posteriors import (
    ENGLISH_VOCABULARY,
    SILENCE_STATE,
    iterate_log_posteriors,
    load_phone_network,
)
from voxkin.alignment.prompt_check import PromptCheck, PromptCheckConfig
from voxkin.alignment.segment_evidence import (
    SegmentEvidence,
    build_free_paths,
    load_calibration,
    measure_segments,
    score_evidence,
)
from voxkin.alignment.vocabulary import FILLER_STATE, SILENCE_STATES, Vocabulary
from voxkin.arrays import Float32
from voxkin.corpus.lexicon import normalize_spelling
from voxkin.errors import InputError
from voxkin.frontend.analysis import Analysis

CALIBRATION_NAME = "english"
# The start of the SHA-256 of the means of each HMM that a built-in model has had. Their files predate
# `check.method`, and stores keep copies of them.
BUILTIN_HMM_DIGESTS = ("8de8d09d34889e7c", "c1acb6545612c590", "bb40c2fc70279089")
PRIOR_SCALE = 0.5  # of the log state priors that are subtracted from the log posteriors
# In nats.
MAX_FRAME_PENALTY = 10
FILLER_PENALTY = 1.5
PHONE_INSERTION_PENALTY = 8


class NetworkPromptChecker:
    """`vocabulary` must have the states of `ENGLISH_VOCABULARY`. It may have a user's lexicon."""

    def __init__(self, vocabulary: Vocabulary, competing_words: list[str]) -> None:
        self._free_paths = build_free_paths(
            vocabulary, PHONE_INSERTION_PENALTY, competing_words, competing_words
        )

    def check_prompt(self, analysis: Analysis, prompt_graph: AlignmentGraph) -> PromptCheck:
        evidence = self.measure_prompt(analysis, prompt_graph)
        return score_evidence(analysis, evidence, load_calibration(CALIBRATION_NAME))

    def measure_prompt(self, analysis: Analysis, prompt_graph: AlignmentGraph) -> SegmentEvidence | str:
        chunks = ((chunk, _compute_emissions(chunk)) for chunk in iterate_log_posteriors(analysis))
        return measure_segments(analysis, chunks, prompt_graph, self._free_paths)


def build_network_checker(aligner: Aligner, config: PromptCheckConfig) -> NetworkPromptChecker | None:
    """Return the checker that `config.method` selects, or None for the check with the model's own HMM."""
    is_builtin = hashlib.sha256(aligner.hmm.bank.means.tobytes()).hexdigest().startswith(BUILTIN_HMM_DIGESTS)
    if config.method == "hmm" or (config.method == "auto" and not is_builtin):
        return None
    vocabulary = aligner.vocabulary
    if (vocabulary.units, vocabulary.state_count) != (
        ENGLISH_VOCABULARY.units,
        ENGLISH_VOCABULARY.state_count,
    ):
        raise InputError(
            "check.method=network needs the English phones with units.states=3. Use check.method=hmm."
        )
    return NetworkPromptChecker(vocabulary, normalize_spelling(config.rivals).split())


def _compute_emissions(log_posteriors: Float32) -> Float32:
    """Return each state's scaled likelihood relative to the best state of its frame, (frames, states)."""
    emissions: Float32 = log_posteriors - np.float32(PRIOR_SCALE) * load_phone_network().log_priors
    emissions[:, : SILENCE_STATES.stop] = emissions[:, [SILENCE_STATE]]
    emissions[:, FILLER_STATE] = -np.inf
    emissions -= emissions.max(axis=1, keepdims=True)
    np.maximum(emissions, -MAX_FRAME_PENALTY, out=emissions)
    emissions[:, FILLER_STATE] = -FILLER_PENALTY
    return emissions
