"""Flat-start training of an aligner from audio and transcripts without timestamps."""

import logging
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from voxkin.alignment.aligner import Aligner, AlignerConfig
from voxkin.alignment.graph import build_alignment_graph
from voxkin.alignment.vocabulary import FILLER_STATE, Vocabulary
from voxkin.arrays import StateDict, array_to_text, text_to_array
from voxkin.corpus.training_data import TrainingData, TrainingFeatures
from voxkin.distributed.sharded import ShardedDataset
from voxkin.errors import InputError
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.audio import Audio
from voxkin.models.bank import GaussianBank
from voxkin.models.baum_welch import TranscribedUtterance, get_utterance_frames, train_hmm
from voxkin.models.em import EmSettings, train_gmm
from voxkin.models.frame_set import FrameSet
from voxkin.models.graph import NO_WORD, Graph
from voxkin.models.hmm import Hmm
from voxkin.models.vq import VqSettings

MAX_FILLER_UTTERANCES = 200  # sufficient to train one GMM

logger = logging.getLogger(__name__)


class _TranscriptStatus(NamedTuple):
    unknown_words: list[str]
    is_alignable: bool  # the transcript has words, and the audio has enough frames for them
    has_known_words: bool


def train_aligner(
    data: TrainingData, config: AlignerConfig
) -> tuple[Aligner, ShardedDataset[TranscribedUtterance]]:
    """Train an aligner, and return it with the utterances that it was trained on."""
    entries = data.load_lexicon(english=config.units.has_dictionary)
    vocabulary = Vocabulary.build_for_training(config.units, entries, data.get_transcripts())
    # The job's arguments form the cache key, so omit the keys that do not affect the features.
    frontend_config = AlignerConfig(features=config.features, margin_ms=config.margin_ms)
    features = data.run_feature_job(partial(_compute_features_and_graph, frontend_config, vocabulary))

    usable_indices = _select_usable_utterances(
        data, features, allow_unknown_words=config.units.kind != "words"
    )
    utterances = features.items.select_items(usable_indices).transform_items(_unpack_utterance)
    trained_hmm = train_hmm(utterances, vocabulary.state_count, config.hmm, data.progress)

    stride = 1 + len(usable_indices) // MAX_FILLER_UTTERANCES
    filler_frames = FrameSet(utterances.select_items(np.s_[::stride]).transform_items(get_utterance_frames))
    hmm = _train_filler_state(trained_hmm.hmm, filler_frames)
    return Aligner(config, vocabulary, replace(trained_hmm, hmm=hmm)), utterances


def _select_usable_utterances(
    data: TrainingData, features: TrainingFeatures[StateDict], *, allow_unknown_words: bool
) -> list[int]:
    """Return the indices of the utterances that can be aligned, and log a warning about the others."""
    usable_indices = []
    unalignable_ids = []
    unknown_word_counts = Counter[str]()
    has_known_words = False
    statuses = features.items.map_items(_check_transcript, data.progress, "Checking text")
    for index, status in enumerate(statuses):
        utterance_id = features.utterances[index].id
        if status.unknown_words and not allow_unknown_words:
            # This also excludes the utterance from the training summary and the cohort.
            data.utterance_durations.pop(utterance_id, None)
            continue
        unknown_word_counts.update(status.unknown_words)
        if status.is_alignable:
            usable_indices.append(index)
            has_known_words |= status.has_known_words
        else:
            unalignable_ids.append(utterance_id)

    if not has_known_words:
        raise InputError(
            "no utterance has both known words and enough speech for its transcript. "
            "Check the file 'text' and the lexicon."
        )
    if unknown_word_counts:
        logger.warning(
            "%d words have no pronunciation and use the filler model, such as: %s.",
            len(unknown_word_counts),
            ", ".join(word for word, _ in unknown_word_counts.most_common(5)),
        )
    if unalignable_ids:
        logger.warning(
            "Skipped %d utterances, such as %s, whose transcript is missing or too long for the audio.",
            len(unalignable_ids),
            unalignable_ids[0],
        )
    return usable_indices


def _compute_features_and_graph(
    config: AlignerConfig, vocabulary: Vocabulary, text: str | None, audio: Audio
) -> StateDict:
    """The graph is cached with the frames, because building it takes as long as one pass over them."""
    alignment_graph = build_alignment_graph(vocabulary.parse_text(text or ""), vocabulary)
    return {
        "frames": config.compute_features(Analysis(audio)).frames,
        "unknown_words": text_to_array(" ".join(alignment_graph.unknown_words)),
        **alignment_graph.graph.to_state_dict(),
    }


def _unpack_utterance(cache_entry: StateDict) -> TranscribedUtterance:
    return cache_entry["frames"], Graph.from_state_dict(cache_entry)


def _check_transcript(cache_entry: StateDict) -> _TranscriptStatus:
    frames, graph = _unpack_utterance(cache_entry)
    has_words = bool((graph.words != NO_WORD).any())
    return _TranscriptStatus(
        unknown_words=array_to_text(cache_entry["unknown_words"]).split(),
        is_alignable=has_words and graph.min_frames <= len(frames),
        has_known_words=bool((graph.topology.states > FILLER_STATE).any()),
    )


def _train_filler_state(hmm: Hmm, frames: FrameSet) -> Hmm:
    """Fit the filler state's GMM to all speech, because a corpus can have few or no unknown words."""
    num_components = hmm.bank.num_components
    vq_config = VqSettings()
    if len(frames) < num_components * vq_config.min_cluster:
        return hmm
    em_config = EmSettings(variance_floor=0.01, floor_kind="relative")
    filler_gmm = train_gmm(frames, num_components, vq_config, em_config).bank
    parameters = {name: values.copy() for name, values in hmm.bank.to_state_dict().items()}
    for name, values in filler_gmm.to_state_dict().items():
        parameters[name][FILLER_STATE] = values[0]
    return Hmm(GaussianBank.from_state_dict(parameters), hmm.self_loop_probabilities)
