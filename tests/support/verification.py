"""Small calibrated models and synthetic recordings, for tests of the verifier and its store."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from synthetic_voices import SAMPLE_RATE, synthesize_utterance

import voxkin


class ModelPaths(NamedTuple):
    """Two model files with different fingerprints."""

    old: Path
    new: Path


def build_calibrated_models(build_once, corpus):
    def train_models(directory):
        for name, component_count in (("old", 8), ("new", 16)):
            path = directory / name
            recipe = voxkin.load_recipe("gmm-ubm", [f"terms={component_count}"])
            voxkin.train(corpus / "background", recipe, path, calibration=False)
            # There are too few synthetic trials to set a threshold for a FAR of 1 %.
            voxkin.calibrate(corpus / "protocol", path, path, operating_point=voxkin.Costs(prior=0.5))

    directory = build_once("calibrated-gmm-ubm-models", train_models)
    return ModelPaths(directory / "old", directory / "new")


def synthesize_audio(speaker_id, utterance_index):
    return voxkin.Audio(synthesize_utterance(speaker_id, utterance_index, 12), SAMPLE_RATE)


def synthesize_recordings(speaker_id, count):
    return [synthesize_audio(speaker_id, index) for index in range(count)]


def execute_sql(sqlite_path, statement):
    """Modify a store directly, without Voxkin's validation."""
    with closing(sqlite3.connect(sqlite_path, isolation_level=None)) as connection:
        connection.execute(statement)
