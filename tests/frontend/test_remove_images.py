import numpy as np

import voxkin
from voxkin import Audio
from voxkin.frontend.analysis import Analysis
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY

CONFIG = voxkin.load_recipe("embedder", ["features.speech.detect=false"]).features


def compute_upper_band_drop(audio):
    """Return how much `remove_images` lowers the mean log energy of the ten highest bands."""
    configs = (CONFIG.model_copy(update={"remove_images": False}), CONFIG)
    before, after = (Analysis(audio).compute_features(config).frames[:, -10:].mean() for config in configs)
    return before - after


def test_compute_features_remove_images_changes_only_crudely_upsampled_audio():
    audio = voxkin.read_audio(DEMO_AUDIO_DIRECTORY / "owner.opus").resample(16000)
    repeated = Audio(np.repeat(audio.resample(8000).samples, 2), 16000)
    assert compute_upper_band_drop(audio) == 0
    assert compute_upper_band_drop(repeated) > 5
