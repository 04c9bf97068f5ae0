import re

import pytest

from tests.support.environment import REPOSITORY_ROOT
from voxkin import InputError, load_recipe
from voxkin.config.recipe import BUILTIN_RECIPES, iterate_config_keys


def test_load_recipe_neiberg2001_has_thesis_values():
    recipe = load_recipe("neiberg2001")
    features = recipe.features
    assert (features.frame_ms, features.shift_ms) == (25.6, 10)
    assert (features.window, features.pre_emphasis) == ("hamming", 0.97)
    assert (features.low_hz, features.high_hz) == (300, 3400)
    assert (features.c0, features.lifter, features.dimensions) == (False, 22, 36)
    assert (recipe.vq.distance, recipe.vq.min_cluster, recipe.vq.stride) == ("mahalanobis", 5, 2)
    assert (recipe.vq.min_decrease, recipe.vq.iterations) == (5e-4, 8)
    assert (recipe.em.min_gain, recipe.em.iterations) == (0.01, 8)
    assert (recipe.em.variance_floor, recipe.em.floor_kind) == (0.001, "flat")
    assert (recipe.cohorts.label, recipe.cohorts.choose) == ("gender", "enrolment-and-test")
    assert (recipe.terms, recipe.map.update, recipe.map.mean_relevance) == (512, "wmv", 16)


def test_load_recipe_toledano2008_has_paper_values():
    recipe = load_recipe("toledano2008")
    features = recipe.features
    assert (features.frame_ms, features.shift_ms, features.window) == (25, 10, "hamming")
    assert (features.cepstra, features.c0, features.dimensions, recipe.units.states) == (13, True, 39, 3)
    assert (recipe.enrolment.method, recipe.scoring.alignment) == ("mllr-map", "separate")


@pytest.mark.parametrize("name", BUILTIN_RECIPES)
def test_recipe_docs_each_builtin_recipe_lists_name_and_keys(name):
    docs = (REPOSITORY_ROOT / "docs" / "recipes.md").read_text()
    configs = load_recipe(name).get_subsystem_configs().values()
    keys = [key for config in configs for key in iterate_config_keys(config.model_dump())]
    keys = [re.sub(r"^ivector\.(?=vq|em)", "", key) for key in keys]  # the docs list these sections once
    assert [key for key in (name, *keys) if f"`{key}`" not in docs] == []


def test_load_recipe_partial_section_keeps_other_values():
    assert load_recipe("prompted", ["norm.speakers=30"]).norm.method == "s"
    assert load_recipe("gmm-ubm", ["aligner.hmm.beam=100"]).aligner.hmm.mixtures == 8


def test_load_recipe_default_equals_class_defaults():
    recipe = load_recipe()
    assert recipe == type(recipe)()


def test_load_recipe_file_and_overrides_apply_over_base(tmp_path):
    path = tmp_path / "custom.toml"
    path.write_bytes(b'\xef\xbb\xbfbase = "neiberg2001"\r\nterms = 8\r\n[features]\r\ncepstra = 10\r\n')
    recipe = load_recipe(path, ["terms = 4", "features.speech.detect=False", "map.update='mv'"])
    assert (recipe.terms, recipe.features.cepstra, recipe.features.high_hz) == (4, 10, 3400)
    assert (recipe.features.speech.detect, recipe.map.update) == (False, "mv")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("term=4", "Did you mean terms"),
        ("cepstra=4", "Did you mean features.cepstra"),
        ("terms", "key=value"),
        ("terms=0", "terms: .* greater than"),
        ("terms.x=1", "terms: "),
        ("em.min_gain=nan", "finite"),
        ("features.sample_rate=8000", "at most 4000"),
        ("features.bands=250", "narrower than an FFT bin"),
        ("cohorts.label=../x", "cohorts.label"),
    ],
)
def test_load_recipe_invalid_override_raises_with_cause(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe("gmm-ubm", [override])
