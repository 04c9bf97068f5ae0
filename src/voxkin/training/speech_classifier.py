"""From a data directory to a `SpeechClassifier`. It requires PyTorch."""

from voxkin.corpus.data_dir import read_dataset
from voxkin.corpus.training_data import TrainingData
from voxkin.corpus.waveforms import load_speaker_waveforms
from voxkin.embeddings.speech_classifier import FEATURES, SpeechClassifier
from voxkin.embeddings.speech_classifier_training import (
    DEFAULT_CONFIG,
    SOURCE_SAMPLE_RATE,
    fit_speech_classifier,
)
from voxkin.files import PathLike
from voxkin.frontend.reader import DEFAULT_READ_OPTIONS
from voxkin.kernels.executor import ALL_CORES, Workers
from voxkin.models.resnet import ResNetConfig
from voxkin.progress import ProgressCallback, ignore_progress
from voxkin.systems.embedding.training import configure_torch

# These select the speech frames. They are those of the recipe `resnet`, whose cached waveforms are reused.
SOURCE_FEATURES = FEATURES.model_copy(
    update={"sample_rate": SOURCE_SAMPLE_RATE, "low_hz": 20, "high_hz": 7600, "bands": 64, "cepstra": 64}
)


def train_speech_classifier(
    data_directory: PathLike,
    config: ResNetConfig = DEFAULT_CONFIG,
    *,
    workers: Workers = ALL_CORES,
    progress: ProgressCallback = ignore_progress,
) -> SpeechClassifier:
    """Train a classifier for `Model.with_speech_classifier`. An interrupted run resumes from its checkpoint.

    Args:
        data_directory: Real speech of many speakers, mostly wideband. The other classes are synthesized.
        config: The size of the network and the number of training steps.
        workers: The threads and the device to train on.
        progress: Receives the progress of each stage.
    """
    data = TrainingData(read_dataset(data_directory, DEFAULT_READ_OPTIONS), workers, progress)
    speakers, checkpoint = load_speaker_waveforms(data, SOURCE_FEATURES, "speech_classifier", config)
    classifier = fit_speech_classifier(speakers, config, configure_torch(workers), progress, checkpoint)
    data.checkpoints.finish_run()
    return classifier
