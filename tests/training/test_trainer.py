import shutil

import voxkin


def test_train_labels_of_held_out_speakers_are_not_reported_as_unknown(run_cli, corpus, tmp_path):
    data_directory = shutil.copytree(corpus / "background", tmp_path / "data")
    (data_directory / "spk2gender").write_text(
        "".join(f"s{index} {'mf'[index % 2]}\n" for index in range(14))
    )
    exit_code, _, stderr = run_cli(
        "train", data_directory, "--set", "terms=4", "--set", "norm.method=t", "--out", tmp_path / "model"
    )
    assert exit_code == 0
    assert "not in the data" not in stderr


def test_train_fusion_recipe_trains_each_subsystem(corpus, tmp_path):
    recipe_path = tmp_path / "fusion.toml"
    recipe_path.write_text('[parts.a]\nterms = 8\n[parts.b]\nbase = "gmm-ubm-8k"\nterms = 4\n')
    voxkin.train(corpus / "background", recipe_path, tmp_path / "model", calibrate_on=corpus / "protocol")
    model = voxkin.load_model(tmp_path / "model")
    assert list(model.get_training_curves()) == ["a ubm all", "b ubm all"]
    assert voxkin.evaluate(corpus / "protocol", model, tmp_path).cllr < 0.6
