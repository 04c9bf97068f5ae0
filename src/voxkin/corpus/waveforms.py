"""The speech of each training speaker as one waveform, for networks that augment it themselves."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from voxkin.arrays import StateDict
from voxkin.cache.checkpoints import Checkpoint
from voxkin.corpus.training_data import TrainingData, get_frames
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.audio import Audio
from voxkin.frontend.augmentation import AugmentationConfig
from voxkin.frontend.features import FeatureConfig


def load_speaker_waveforms(
    data: TrainingData, features: FeatureConfig, *checkpoint_inputs: object
) -> tuple[list[NDArray[np.float16]], Checkpoint]:
    """Return each speaker's speech without pauses, (samples,) at `features.sample_rate`, all in memory.

    Also return a checkpoint that depends on that speech and on `checkpoint_inputs`.
    """
    clean_data = replace(data, augmentation=AugmentationConfig())
    utterances, items = clean_data.run_feature_job(partial(_extract_speech_samples, features))
    waveforms = items.map_items(get_frames, data.progress, "Gathering")
    by_speaker: dict[str, list[NDArray[np.float16]]] = {}
    for utterance, samples in zip(utterances, waveforms, strict=True):
        by_speaker.setdefault(utterance.speaker, []).append(np.asarray(samples, np.float16).ravel())
    checkpoint = items.get_checkpoint([utterance.speaker for utterance in utterances], *checkpoint_inputs)
    return [np.concatenate(by_speaker.pop(speaker)) for speaker in list(by_speaker)], checkpoint


def _extract_speech_samples(config: FeatureConfig, _text: str | None, audio: Audio) -> StateDict:
    """Return the samples of the speech frames, (frames, shift samples), with unit RMS."""
    analysis = Analysis(audio)
    speech_mask = analysis.get_speech_mask(config, config.speech)
    samples = analysis.get_samples(config.sample_rate)[config.shift_samples :]  # the frames' middle parts
    frames = np.resize(samples, (len(speech_mask), config.shift_samples))[speech_mask]
    if len(frames):
        frames = (frames - frames.mean()) / (frames.std() + 1e-20)
    return {"frames": frames.astype(np.float16)}
