"""Training the speaker-independent models of a text-prompted system."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from voxkin.alignment.training import train_aligner
from voxkin.alignment.vocabulary import FILLER_STATE, SILENCE_STATES
from voxkin.arrays import Int32
from voxkin.corpus.training_data import TrainingData
from voxkin.distributed.sharded import ShardedDataset
from voxkin.models.baum_welch import TranscribedUtterance
from voxkin.models.classifier import StateClassifier, train_classifier
from voxkin.models.hmm import Hmm, viterbi
from voxkin.models.mllr import regression_tree
from voxkin.systems.prompted.config import TextPromptedConfig
from voxkin.systems.prompted.system import TextPromptedSystem

MAX_CLASSIFIER_FRAMES = 4_000_000  # they are held in memory, for random sampling


def train_text_prompted_system(data: TrainingData, recipe: TextPromptedConfig) -> TextPromptedSystem:
    aligner, utterances = train_aligner(data, recipe)
    classifier = None
    if recipe.classifier.epochs:
        classifier = _train_state_classifier(aligner.hmm, utterances, data, recipe)
    return TextPromptedSystem(recipe, aligner, regression_tree(aligner.hmm.bank), classifier)


def _train_state_classifier(
    hmm: Hmm, utterances: ShardedDataset[TranscribedUtterance], data: TrainingData, recipe: TextPromptedConfig
) -> StateClassifier:
    num_ceps = recipe.features.cepstra
    subset = utterances.sample_items(MAX_CLASSIFIER_FRAMES)
    labeling_job = partial(_label_frames, hmm, recipe.hmm.beam, num_ceps)
    examples = list(subset.map_items(labeling_job, data.progress, "Aligning"))
    checkpoint = subset.get_checkpoint(labeling_job, recipe.classifier)
    return train_classifier(
        examples, hmm.bank.num_states, num_ceps, recipe.classifier, data.workers, data.progress, checkpoint
    )


def _label_frames(
    hmm: Hmm, beam: float, num_ceps: int, utterance: TranscribedUtterance
) -> tuple[NDArray[np.float16], Int32]:
    """Return the cepstra with their deltas, and each frame's state.

    The state is −1, which training ignores, for unknown words and for every other frame of silence, which
    would otherwise dominate.
    """
    frames, graph = utterance
    path = viterbi(hmm, graph, frames, beam)
    states = graph.topology.states[path.nodes] if path else np.full(len(frames), FILLER_STATE, np.int32)
    is_skipped_silence = (states < SILENCE_STATES.stop) & (np.arange(len(frames)) % 2 == 0)
    targets = np.where(is_skipped_silence | (states == FILLER_STATE), np.int32(-1), states)
    return frames[:, : 2 * num_ceps].astype(np.float16), targets
