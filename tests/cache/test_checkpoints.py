import logging
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import voxkin
from tests.support.environment import skip_or_fail
from tests.support.file_trees import list_files
from voxkin.cache.checkpoints import CheckpointManager
from voxkin.corpus.data_dir import read_dataset
from voxkin.models import classifier

KILLED_TRAINING_SCRIPT = """
import os, signal, sys
import voxkin

def kill_during_em(stage, completed, total):
    if stage.endswith("EM") and completed > 60:
        os.kill(os.getpid(), signal.SIGKILL)

recipe = voxkin.load_recipe("gmm-ubm", ["terms=32"])
voxkin.train(sys.argv[1], recipe, sys.argv[2], calibration=False, progress=kill_during_em)
"""

pytestmark = pytest.mark.usefixtures("cache_directory")


class TrainingInterruptedError(Exception):
    pass


def interrupt_at_step(stage_suffix, step):
    """Return a progress callback that raises once a stage has completed `step` steps."""

    def report_progress(stage, completed, total):
        if stage.endswith(stage_suffix) and step <= completed < total:
            raise TrainingInterruptedError

    return report_progress


def test_train_after_sigkill_resumes_to_same_model(
    corpus, cache_directory, model_path, train_model_bytes, tmp_path, caplog
):
    command = [sys.executable, "-c", KILLED_TRAINING_SCRIPT, corpus / "background", tmp_path / "model"]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    utterance_count = len(read_dataset(corpus / "background").utterances)
    assert len(list_files(cache_directory)) > utterance_count

    caplog.set_level(logging.INFO, "voxkin")
    progress_events = []
    assert train_model_bytes(progress=lambda *event: progress_events.append(event)) == model_path.read_bytes()
    first_step = min(completed for stage, completed, _ in progress_events if stage.endswith(("VQ", "EM")))
    assert first_step == 55  # the start of the sixth of nine passes
    assert "Resuming from the checkpoints" in caplog.text
    assert len(list_files(cache_directory)) == utterance_count


def test_train_with_other_config_ignores_checkpoints(model_path, train_model_bytes):
    with pytest.raises(TrainingInterruptedError):
        train_model_bytes("terms=32", "em.variance_floor=0.5", progress=interrupt_at_step("EM", 90))
    assert train_model_bytes() == model_path.read_bytes()


def test_train_classifier_after_interruption_resumes_to_same_layers(monkeypatch):
    monkeypatch.setattr(classifier, "CHECKPOINT_STEPS", 100)
    rng = np.random.default_rng(0)
    frames = rng.normal(size=(500, 4)).astype("f4")
    states = rng.integers(3, size=500).astype("i4")
    config = classifier.ClassifierConfig(width=8)
    train = partial(classifier.train_classifier, [(frames, states)], 3, 2, config, voxkin.Workers(1))
    with pytest.raises(TrainingInterruptedError):
        train(interrupt_at_step("Classifier", 250), CheckpointManager().get_checkpoint("test"))

    progress_events = []
    resumed = train(lambda *event: progress_events.append(event), CheckpointManager().get_checkpoint("test"))
    assert progress_events[0] == ("Classifier", 0, 100)
    for actual, expected in zip(resumed.layers, train().layers, strict=True):
        assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("recipe_name", "overrides"),
    [
        ("xvector", "network.steps=10 network.width=8 network.batch=8 simulation.copies=1"),
        ("resnet-8k", "resnet.steps=10 resnet.num_channels=2 resnet.batch_size=14"),
    ],
)
def test_train_network_after_interruption_resumes_to_same_model(
    train_model_bytes, monkeypatch, recipe_name, overrides
):
    try:
        from voxkin.models import gradient_descent
    except ImportError:
        skip_or_fail("needs the extra [training]")
    monkeypatch.setattr(gradient_descent, "CHECKPOINT_STEPS", 4)
    train = partial(train_model_bytes, *overrides.split(), "norm.method=none", recipe_name=recipe_name)
    expected = train()
    with pytest.raises(TrainingInterruptedError):
        train(progress=interrupt_at_step("Network", 6))

    progress_events = []
    assert train(progress=lambda *event: progress_events.append(event)) == expected
    assert ("Network", 0, 6) in progress_events
