import pytest

import voxkin


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """The path of an empty cache for one test. The directory does not exist yet."""
    monkeypatch.setenv("VOXKIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def train_model_bytes(corpus, tmp_path):
    """Return a function that trains on `corpus`. Its default recipe is that of `model_path`."""

    def train_model(*overrides, recipe_name="gmm-ubm", data=corpus / "background", **options):
        recipe = voxkin.load_recipe(recipe_name, overrides or ["terms=32"])
        voxkin.train(data, recipe, tmp_path / "model", calibration=False, **options)
        return (tmp_path / "model").read_bytes()

    return train_model
