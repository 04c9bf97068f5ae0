"""Every Python name, recipe key, CLI flag and JSON field in the docs of commit 3557323 still resolves."""

import inspect
import json
import re
from dataclasses import asdict
from pathlib import Path
from pkgutil import resolve_name

import pytest

import voxkin

MODULE_ATTRIBUTES = {
    "voxkin": (
        "Audio Cluster ClusterError Costs InputError ReadOptions Speakers Verifier Workers align calibrate "
        "compare demo download evaluate export_features import_corpus load_model load_recipe random_prompt "
        "read_audio report reproduce save_model train Verifier.enroll Verifier.verify Verifier.identify "
        "Verifier.compare Speakers.all Speakers.show Speakers.delete Speakers.export Speakers.import_from "
        "Speakers.purge Cluster.__enter__"
    ),
    "voxkin.frontend.features": "extract_features",
    "voxkin.frontend.mfcc": "mfcc mel_energies MfccSettings",
    "voxkin.frontend.speech": "detect_speech",
    "voxkin.models.adaptation": "MapSettings adapt",
    "voxkin.models.bank": "GaussianBank GaussianBank.gmm",
    "voxkin.models.baum_welch": "train_hmm reestimate split_mixtures",
    "voxkin.models.em": "EmSettings maximise refine_gmm train_gmm",
    "voxkin.models.frame_set": "FrameSet",
    "voxkin.models.graph": "GraphBuilder",
    "voxkin.models.hmm": "Hmm viterbi collect_hmm_statistics",
    "voxkin.models.likelihood": "log_likelihoods select_top_terms shift_from",
    "voxkin.models.mllr": "regression_tree estimate_transform",
    "voxkin.models.statistics": "collect_statistics",
    "voxkin.models.vq": "VqSettings quantise",
    "voxkin.scoring.logistic": "fit_llr",
    "voxkin.scoring.metrics": (
        "equal_error_rate ErrorCurve ErrorCurve.eer ErrorCurve.min_dcf ErrorCurve.cllr ErrorCurve.min_cllr"
    ),
    "voxkin.scoring.normalisation": "z_norm t_norm same_label jackknife",
}

PARAMETER_NAMES = {
    "voxkin:Audio": "samples rate",
    "voxkin:Cluster": "address",
    "voxkin:ReadOptions": "channel start end coding rate max_seconds max_samples",
    "voxkin:Verifier": "model store false_accepts create",
    "voxkin:Verifier.enroll": "texts consent force",
    "voxkin:Verifier.verify": "prompt",
    "voxkin:Workers": "threads device",
    "voxkin:align": "audio text",
    "voxkin:calibrate": "workers",
    "voxkin:evaluate": "reading progress workers",
    "voxkin:export_features": "archive reading progress workers",
    "voxkin:load_model": "lexicon",
    "voxkin:read_audio": "source options",
    "voxkin:reproduce": "workers",
    "voxkin:train": "lexicon reading progress workers",
    "voxkin.models.adaptation:MapSettings": "update",
    "voxkin.models.bank:GaussianBank.gmm": "weights means variances",
    "voxkin.scoring.metrics:ErrorCurve": "targets nontargets",
}

AUDIO_FLAGS = "--channel --coding --rate"
EXECUTOR_FLAGS = "--threads --cluster --device"
COST_FLAGS = "--prior --miss-cost --false-accept-cost"
COMMAND_FLAGS = {
    "": "--version",
    "align": f"--text --model --phones --lexicon --json {AUDIO_FLAGS}",
    "calibrate": (
        f"--out --model --false-accepts --per-speaker --set --json "
        f"{COST_FLAGS} {AUDIO_FLAGS} {EXECUTOR_FLAGS}"
    ),
    "compare": f"--model --false-accepts --json {AUDIO_FLAGS}",
    "demo": "--json",
    "download": "--mirror --json",
    "enroll": f"--model --text --consent --force --store --json {AUDIO_FLAGS}",
    "evaluate": (
        "--out --model --ignore-text --set --lexicon --plots --json "
        f"{COST_FLAGS} {AUDIO_FLAGS} {EXECUTOR_FLAGS}"
    ),
    "features": f"--out --recipe --format --set --threads --cluster --json {AUDIO_FLAGS}",
    "identify": f"--model --false-accepts --store --json {AUDIO_FLAGS}",
    "import": "--test-speakers --json",
    "prompt": "--digits --json",
    "report": f"--out --also --plots --json {COST_FLAGS}",
    "reproduce": f"--out --set --json {AUDIO_FLAGS} {EXECUTOR_FLAGS}",
    "serve": (
        "--host --port --workers --text-independent --challenge-seconds --new-keys --model --false-accepts "
        "--store"
    ),
    "speakers delete": "--store --json",
    "speakers export": "--store --json",
    "speakers import": "--replace --store --json",
    "speakers list": "--store --json",
    "speakers purge": "--days --store --json",
    "speakers show": "--store --json",
    "train": (
        f"--out --recipe --set --calibrate-on --no-calibration --lexicon --json "
        f"{AUDIO_FLAGS} {EXECUTOR_FLAGS}"
    ),
    "verify": f"--model --prompt --false-accepts --store --json {AUDIO_FLAGS}",
}

RECIPE_NAMES = (
    "embedder gmm-ubm gmm-ubm-8k ivector neiberg2001 neural prompted prompted-8k shipped toledano2008 "
    "word-hmm xvector xvector-8k"
)
METRIC_NAMES = (
    "eer hull_eer min_dcf actual_dcf cllr min_cllr eer_interval cllr_interval false_accepts false_rejects "
    "geometric_mean_error operating_point undecided least_false_accepts least_false_rejects groups menagerie "
    "prompt_eer accepted_replays unknown_words"
)
# test_release_files.py checks the fields of verdicts, identifications and speaker records.
ENROLLMENT_FIELDS = "name added ignored speech_seconds more_seconds restarted flags"


def list_dotted_keys(section, prefix=""):
    keys = []
    for name, value in section.items():
        keys.append(f"{prefix}{name}")
        if isinstance(value, dict):
            keys += list_dotted_keys(value, f"{prefix}{name}.")
    return keys


@pytest.mark.parametrize("module", MODULE_ATTRIBUTES)
def test_documented_module_has_documented_attributes(module):
    for attribute in MODULE_ATTRIBUTES[module].split():
        assert callable(resolve_name(f"{module}:{attribute}"))


@pytest.mark.parametrize("function", PARAMETER_NAMES)
def test_documented_function_has_documented_parameters(function):
    parameters = inspect.signature(resolve_name(function)).parameters
    assert set(PARAMETER_NAMES[function].split()) <= set(parameters)


@pytest.mark.parametrize("command", COMMAND_FLAGS)
def test_documented_command_has_release_flags(run_cli, command):
    exit_code, help_text, _ = run_cli(*command.split(), "--help")
    assert exit_code == 0
    listed_flags = re.findall(r"^  (?:-\w, )?(--[\w-]+)", help_text, re.MULTILINE)
    assert set(COMMAND_FLAGS[command].split()) <= set(listed_flags)


def test_documented_recipes_have_documented_keys():
    documented_keys = Path(__file__).with_name("documented_recipe_keys.txt").read_text().split()
    actual_keys = set()
    for name in RECIPE_NAMES.split():
        actual_keys.update(list_dotted_keys(voxkin.load_recipe(name).model_dump()))
    assert set(documented_keys) <= actual_keys


def test_evaluate_writes_documented_metrics(corpus, model_path, tmp_path):
    voxkin.evaluate(corpus / "protocol", model_path, tmp_path)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert set(METRIC_NAMES.split()) <= set(metrics)


def test_enroll_returns_documented_fields(tmp_path):
    fixture_directory = Path(__file__).with_name("fixtures")
    verifier = voxkin.Verifier(fixture_directory / "gmm-ubm.voxkin", tmp_path / "voices.db")
    enrollment = verifier.enroll("alice", fixture_directory / "enrollment.flac")
    assert set(ENROLLMENT_FIELDS.split()) <= set(asdict(enrollment))
