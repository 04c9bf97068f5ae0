"""Train the acoustic model of the English prompt check.

    uv run --all-extras shipped/build_phone_network.py SPEECH CACHE [--device cuda]

The built-in model's HMMs label each frame of the training sets. The labels and a checkpoint are kept in the
directory CACHE, so an interrupted run resumes: empty it after changing the code, the options or the speech.
"""

import argparse
from collections import Counter
from dataclasses import fields
from pathlib import Path

import numpy as np
from subsystems import merge_training_sets

import voxkin
from voxkin.alignment.phone_network_training import (
    IGNORED_STATE,
    LabeledSpeech,
    PhoneTrainingConfig,
    train_phone_network,
)
from voxkin.alignment.phone_posteriors import ENGLISH_VOCABULARY, FEATURES, PHONE_NETWORK_PATH
from voxkin.alignment.vocabulary import FILLER_STATE, SILENCE_STATES
from voxkin.cache.checkpoints import Checkpoint
from voxkin.cli.display import show_progress
from voxkin.corpus.data_dir import read_dataset
from voxkin.frontend.analysis import Analysis
from voxkin.kernels.vad import dilate_mask
from voxkin.progress import track_progress
from voxkin.systems.embedding.training import configure_torch
from voxkin.tensor_io import deserialize_arrays, serialize_arrays

SILENCE_MARGIN_FRAMES = 25
CORPUS_DURATION_EXPONENT = 0.6  # below 1, so that the small corpora of calls and accents count for more


class FileCheckpoint(Checkpoint):
    def __init__(self, path):
        self.path = path

    def load_state(self):
        return deserialize_arrays(self.path.read_bytes()) if self.path.exists() else None

    def save_state(self, state):
        temporary_path = self.path.with_suffix(".partial")
        temporary_path.write_bytes(serialize_arrays(state))
        temporary_path.replace(self.path)


def label_utterance(model, utterance):
    """Return the samples and the state of each frame, without long pauses, or None if alignment fails."""
    analysis = Analysis(utterance.recording.read())
    aligner = model.prompted_systems["wide-hmm" if analysis.quality.is_wideband else "narrow-hmm"].aligner
    features = aligner.config.compute_features(analysis)
    alignment = aligner.align_frames(features.frames, aligner.build_graph(utterance.text), beam_scale=2)
    if alignment is None:
        return None
    shift = FEATURES.shift_samples
    samples = analysis.get_samples(FEATURES.sample_rate)
    frame_count = FEATURES.count_frames(len(samples))
    states = np.zeros(frame_count + 1, np.int16)
    # The three silence states become one, because they only differ in the channels that they fit.
    states[features.frame_indices] = np.where(alignment.states < SILENCE_STATES.stop, 0, alignment.states)
    states = np.where(states == FILLER_STATE, IGNORED_STATE, states)[:frame_count].astype(np.int16)
    frames = np.resize(samples[(FEATURES.frame_samples - shift) // 2 :], (frame_count, shift))
    frames = (frames - frames.mean()) / (frames[states != 0].std() + 1e-20)
    is_kept = dilate_mask(states != 0, SILENCE_MARGIN_FRAMES)
    return frames[is_kept].astype(np.float16), states[is_kept]


def label_speech(data_directory, workers, progress):
    model = voxkin.load_model()
    dataset = read_dataset(data_directory, voxkin.ReadOptions())
    corpus_names = dataset.read_labels("corpus")
    results = workers.map(lambda utterance: label_utterance(model, utterance), dataset.utterances)
    results = track_progress(results, progress, "Aligning", len(dataset.utterances))
    examples = [
        (*result, corpus_names[utterance.id])
        for utterance, result in zip(dataset.utterances, results, strict=True)
        if result is not None
    ]
    frame_counts = Counter()
    for _, states, corpus in examples:
        frame_counts[corpus] += len(states)
    weights = [
        np.full(len(states), frame_counts[corpus] ** (CORPUS_DURATION_EXPONENT - 1))
        for _, states, corpus in examples
    ]
    samples, states, _ = zip(*examples, strict=True)
    return LabeledSpeech(np.concatenate(samples), np.concatenate(states), np.concatenate(weights))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speech", type=Path, help="the directory with the training sets")
    parser.add_argument("cache", type=Path)
    parser.add_argument("--out", type=Path, default=PHONE_NETWORK_PATH)
    parser.add_argument("--device", default="cpu", help="where to train")
    parser.add_argument("--threads", type=int)
    for field in fields(PhoneTrainingConfig):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=field.type, default=field.default)
    args = parser.parse_args()
    config = PhoneTrainingConfig(*(getattr(args, field.name) for field in fields(PhoneTrainingConfig)))
    data_directory = merge_training_sets(args.speech, args.cache)
    labels = FileCheckpoint(args.cache / "labeled-speech.safetensors")
    checkpoint = FileCheckpoint(args.cache / "phone-network-checkpoint.safetensors")
    with show_progress() as progress:
        if not labels.path.exists():
            labels.save_state(label_speech(data_directory, voxkin.Workers(args.threads), progress)._asdict())
        device = configure_torch(voxkin.Workers(args.threads, args.device))
        speech = LabeledSpeech(**labels.load_state())
        network = train_phone_network(
            speech, ENGLISH_VOCABULARY.state_count, FEATURES, config, device, progress, checkpoint
        )
    args.out.write_bytes(serialize_arrays(network.to_state_dict()))


if __name__ == "__main__":
    main()
