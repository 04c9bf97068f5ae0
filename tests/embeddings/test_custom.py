"""A caller's own Python embedder."""

import numpy as np
import pytest
from synthetic_voices import SAMPLE_RATE, synthesize_utterance

import voxkin
from voxkin import Audio, InputError


class ProjectionEmbedder:
    def __init__(self, seed=0):
        self.weights = np.random.default_rng(seed).normal(size=(80, 24))

    def get_feature_config(self, recipe_config):
        return recipe_config

    def embed_windows(self, windows):
        return [(window - window.mean()).mean(axis=0) @ self.weights for window in windows]


@pytest.fixture(scope="module")
def custom_model_path(build_once, corpus):
    def train_model(directory):
        recipe = voxkin.load_recipe("embedder", ["wccn.utterances=20", "norm.copies=1"])
        options = {"embedder": ProjectionEmbedder(), "calibration": False}
        voxkin.train(corpus / "background", recipe, directory / "model", **options)

    return build_once("custom-embedder", train_model) / "model"


def score_speakers(model):
    enrollment, *tests = (
        model.prepare(Audio(synthesize_utterance(speaker, take), SAMPLE_RATE))
        for speaker, take in [(100, 0), (100, 1), (101, 1)]
    )
    gallery = model.gather([model.enroll([enrollment])])
    return [model.judge(test, gallery)[0].llr for test in tests]


def test_load_model_with_its_embedder_scores_target_higher(custom_model_path):
    model = voxkin.load_model(custom_model_path, embedder=ProjectionEmbedder())
    target_score, impostor_score = score_speakers(model)
    assert target_score > impostor_score


def test_load_model_without_its_embedder_opens_but_cannot_score(custom_model_path):
    assert b"ProjectionEmbedder" not in custom_model_path.read_bytes()
    model = voxkin.load_model(custom_model_path)
    with pytest.raises(InputError, match=r"load_model\(path, embedder="):
        score_speakers(model)


@pytest.mark.parametrize(
    ("embedder", "message"), [(ProjectionEmbedder(1), "other embeddings"), ("cam.onnx", "must be an object")]
)
def test_load_model_with_another_embedder_raises(custom_model_path, embedder, message):
    with pytest.raises(InputError, match=message):
        voxkin.load_model(custom_model_path, embedder=embedder)


@pytest.mark.parametrize(("output", "message"), [(np.ones(4), "shape"), (np.full((1, 4), np.nan), "NaN")])
def test_train_embedder_with_invalid_output_raises(tmp_path, output, message):
    embedder = ProjectionEmbedder()
    embedder.embed_windows = lambda _: output
    with pytest.raises(InputError, match=message):
        voxkin.train(tmp_path, "embedder", tmp_path / "model", embedder=embedder)
