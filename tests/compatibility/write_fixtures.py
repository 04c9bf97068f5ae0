"""Write the compatibility fixtures with whichever Voxkin is importable. See README.md."""

import json
import subprocess
import sys
import tempfile
from contextlib import chdir
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import soundfile
from synthetic_voices import SAMPLE_RATE, synthesize_utterance

import voxkin
from tests.compatibility.scoring import PROMPT, RECORDING_NAMES, score_with_model, verify_with_store
from tests.support.prompted_corpus import WORDS, write_prompted_corpus

SMALL_FEATURES = ["features.cepstra=6", "features.deltas=0"]
SMALL_COHORT = ["norm.speakers=3", "norm.segments=3", "norm.segment_seconds=1", "norm.nearest=3"]
GMM_OVERRIDES = [*SMALL_FEATURES, *SMALL_COHORT, "terms=8"]
HMM_OVERRIDES = [
    *SMALL_FEATURES,
    *SMALL_COHORT,
    "units.english=false",
    "hmm.mixtures=1",
    "classifier.width=16",
    "check.hesitations=ee",
    f"check.rivals={' '.join(WORDS)}",
    "check.tolerance=100",
]
EMBEDDING_OVERRIDES = [*SMALL_COHORT, "simulation.copies=1", "simulation.speeds=1", "simulation.share=0"]
IVECTOR_OVERRIDES = [*SMALL_FEATURES, *EMBEDDING_OVERRIDES, "ivector.terms=8", "ivector.size=8"]
XVECTOR_OVERRIDES = [*EMBEDDING_OVERRIDES, "network.steps=40", "network.width=8", "network.size=8"]
SINGLE_SYSTEM_OVERRIDES = {
    "gmm-ubm": [*GMM_OVERRIDES, "norm.method=zt"],
    "neiberg2001": [*GMM_OVERRIDES, "cohorts.assign_terms=4", "norm.method=h"],
    "prompted": HMM_OVERRIDES,
    "word-hmm": [*HMM_OVERRIDES, "units.states=3"],
    "ivector": IVECTOR_OVERRIDES,
    "xvector": XVECTOR_OVERRIDES,
    "embedder": [*EMBEDDING_OVERRIDES, "embedder=embedder.onnx"],
}
FUSION_PARTS = {"gmm-ubm": GMM_OVERRIDES, "prompted": HMM_OVERRIDES, "ivector": IVECTOR_OVERRIDES}
ONNX_GRAPH = """<ir_version: 8, opset_import: ["" : 14]>
embedder (float[B, T, 80] feats) => (float[B, 8] embs) {
    projected = MatMul(feats, weights)
    magnitudes = Abs(projected)
    embs = ReduceMean<axes = [1], keepdims = 0>(magnitudes)
}"""


def write_training_inputs():
    """Write the corpus and the ONNX embedder to the working directory."""
    write_prompted_corpus(Path())
    handsets = "".join(f"s{speaker} h{speaker // 2 % 2}\n" for speaker in range(30))
    Path("background/spk2handset").write_text(handsets)
    # Without genders every non-target trial counts toward the 50 that a threshold needs.
    for path in Path("protocol").glob("*/spk2gender"):
        path.unlink()

    embedder = onnx.parser.parse_model(ONNX_GRAPH)
    weights = np.random.default_rng(0).normal(size=(80, 8)).astype(np.float32)
    embedder.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.save(embedder, "embedder.onnx")


def write_recordings(output_directory):
    for name, (speaker, take) in zip(RECORDING_NAMES, [(100, 0), (100, 1), (101, 1)], strict=True):
        samples = synthesize_utterance(speaker, take, text=PROMPT)
        soundfile.write(output_directory / f"{name}.flac", samples, SAMPLE_RATE)


def calibrate_model(model_path):
    """Use equal priors: the protocol has too few trials to set a threshold for a FAR of 1 %."""
    options = ["--model", model_path, "--out", model_path, "--prior", "0.5"]
    subprocess.run([sys.executable, "-m", "voxkin", "calibrate", "protocol", *options], check=True)


def write_models(output_directory):
    for name, overrides in SINGLE_SYSTEM_OVERRIDES.items():
        recipe = voxkin.load_recipe(name, overrides)
        lexicon = "lexicon" if name == "prompted" else None
        model_path = output_directory / f"{name}.voxkin"
        voxkin.train("background", recipe, model_path, calibration=False, lexicon=lexicon)
    calibrate_model(output_directory / "gmm-ubm.voxkin")

    Path("fusion.toml").write_text("".join(f'[parts.{name}]\nbase = "{name}"\n' for name in FUSION_PARTS))
    overrides = [f"parts.{name}.{override}" for name, values in FUSION_PARTS.items() for override in values]
    recipe = voxkin.load_recipe("fusion.toml", overrides)
    model_path = output_directory / "fusion.voxkin"
    voxkin.train("background", recipe, model_path, calibration=False, lexicon="lexicon")
    calibrate_model(model_path)


def write_store_and_export(output_directory):
    """Enroll alice and bob with the fusion, and carol with the GMM-UBM. Return the verifier."""
    enrollments = [("carol", 102, "gmm-ubm"), ("bob", 101, "fusion"), ("alice", 100, "fusion")]
    for name, speaker, model_name in enrollments:
        verifier = voxkin.Verifier(output_directory / f"{model_name}.voxkin", "store.db")
        recordings = [
            voxkin.Audio(synthesize_utterance(speaker, take, text=PROMPT), SAMPLE_RATE) for take in (2, 3, 4)
        ]
        verifier.enroll(name, recordings, [PROMPT] * len(recordings), consent=f"form {speaker}", force=True)
        verifier.speakers.store.database.close()
    (output_directory / "store.db").write_bytes(Path("store.db").read_bytes())
    verifier.speakers.export(output_directory / "export.db", ["carol"])
    return verifier


def write_fixtures(output_directory):
    output_directory.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as working_directory, chdir(working_directory):
        write_training_inputs()
        write_recordings(output_directory)
        write_models(output_directory)
        verifier = write_store_and_export(output_directory)
        expected = {
            "speakers": [asdict(speaker) for speaker in verifier.speakers.all()],
            "store": verify_with_store(verifier, output_directory),
            "models": {
                path.stem: score_with_model(voxkin.load_model(path), output_directory)
                for path in sorted(output_directory.glob("*.voxkin"))
            },
        }
    (output_directory / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]).resolve())
