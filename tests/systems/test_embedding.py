"""The i-vector and x-vector recipes, from training to evaluation."""

from importlib.util import find_spec

import pytest

import voxkin
from tests.support.environment import skip_or_fail

SMALL_MODEL_OVERRIDES = {
    "ivector": ["ivector.terms=16", "ivector.size=12"],
    "xvector": ["network.steps=240", "network.width=32", "network.size=16", "network.batch=32"],
}


@pytest.mark.parametrize("recipe_name", SMALL_MODEL_OVERRIDES)
def test_embedding_recipe_on_synthetic_corpus_has_low_eer(recipe_name, corpus, tmp_path):
    if recipe_name == "xvector" and not find_spec("torch"):
        skip_or_fail("needs the extra [training]")
    overrides = [*SMALL_MODEL_OVERRIDES[recipe_name], "simulation.copies=3", "simulation.share=0.1"]
    recipe = voxkin.load_recipe(recipe_name, overrides)
    voxkin.train(corpus / "background", recipe, tmp_path / "model", calibration=False)
    assert voxkin.evaluate(corpus / "protocol", tmp_path / "model", tmp_path).eer < 0.2


def test_train_xvector_without_torch_reports_missing_extra(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("voxkin.systems.embedding.training.find_spec", lambda _: None)
    with pytest.raises(voxkin.InputError, match=r"extra \[training\]"):
        voxkin.train(corpus / "background", "xvector", tmp_path / "model")


def test_load_recipe_network_with_cepstral_features_raises():
    with pytest.raises(voxkin.InputError, match="plain log energies"):
        voxkin.load_recipe("ivector", ["extractor=network"])
