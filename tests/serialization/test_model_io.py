import os

import numpy as np
import pytest

from voxkin import InputError, load_model, load_recipe, save_model
from voxkin.tensor_io import serialize_arrays


def test_save_model_non_model_path_raises_and_keeps_file(model_path, tmp_path):
    (tmp_path / "recording.wav").write_bytes(b"RIFF")
    for output_path in (tmp_path / "recording.wav", f"{tmp_path}/new/"):
        with pytest.raises(InputError):
            save_model(load_model(model_path), output_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"RIFF"]


def test_save_model_round_trip_is_byte_identical(model_path, tmp_path):
    model = load_model(model_path)
    save_model(model, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == model_path.read_bytes()
    assert model.recipe == load_recipe("gmm-ubm", ["terms=32"])
    assert len(model.get_training_curves()["ubm all"]) == model.recipe.em.iterations + 1


def test_save_model_write_error_keeps_previous_file(model_path, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    previous_content = model_path.read_bytes()[:100]
    (tmp_path / "model").write_bytes(previous_content)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        save_model(load_model(model_path), tmp_path / "model")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [previous_content]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: b"", "damaged"),
        (lambda content: content[:-9], "damaged"),
        (lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:], "damaged"),
        (lambda content: content.replace(b'terms\\":32', b'terms\\":33'), "damaged"),
        (lambda content: serialize_arrays({"x": np.zeros(1)}), "not a Voxkin model"),
        (lambda content: content.replace(b'format\\":2', b'format\\":9'), "newer Voxkin"),
    ],
    ids=["empty", "truncated", "flipped bit", "edited header", "no header", "newer format"],
)
def test_load_model_corrupt_or_newer_file_raises(model_path, tmp_path, corrupt, message):
    (tmp_path / "model").write_bytes(corrupt(model_path.read_bytes()))
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "model")


def test_load_model_overrides_allow_only_scoring_time_keys(model_path):
    assert load_model(model_path, ["map.update=wmv"]).recipe.map.update == "wmv"
    with pytest.raises(InputError, match="Train again"):
        load_model(model_path, ["features.lifter=0"])


def test_load_model_override_of_unknown_part_names_it_and_known_parts():
    with pytest.raises(InputError, match=r"no part is called 'wide-gmm'\. Use one of narrow-gmm, "):
        load_model(None, ["parts.wide-gmm.norm.method=t"])


def test_load_model_override_invalidates_voiceprints(model_path, corpus):
    original_model = load_model(model_path)
    modified_model = load_model(model_path, ["map.mean_relevance=3"])
    voiceprint = original_model.enroll([original_model.prepare(corpus / "background" / "s0" / "0.wav")])
    with pytest.raises(InputError, match="another model"):
        modified_model.gather([voiceprint])
