"""Rebuild the built-in model, and the upgrade for the first release's model. Print the model card's table.

    uv run --all-extras shipped/build.py SPEECH CACHE [--device cuda]

Subsystems and scores are kept in the directory CACHE, so an interrupted run resumes. They are identified by
their recipes and parameters alone: empty CACHE after changing the code or the speech.
"""

import argparse
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from figures import fit_without_corpus, print_table, print_threshold_table
from measurements import (
    PROTOCOLS,
    get_corpus,
    load_protocol,
    measure_trial_sets,
    replace_scores,
    select_subsystems,
)
from subsystems import assemble_model, merge_training_sets

import voxkin
from voxkin.arrays import add_key_prefix
from voxkin.cli.display import show_progress
from voxkin.embeddings.speech_classifier import SpeechClassifier
from voxkin.inference.fingerprints import hash_speaker_ids
from voxkin.scoring.measurements import TrialMeasurements
from voxkin.serialization.model_io import BUILTIN_MODEL_PATH, deserialize_model
from voxkin.serialization.model_upgrade import UPGRADE_PATH
from voxkin.tensor_io import deserialize_arrays, serialize_arrays

RELEASED_MODEL = "3557323a0ac2d61976e6e5538e42f62d504c0107:src/voxkin/data/shipped.voxkin"
# They get no weight in the upgraded calibration. Each is scored on the same trials as its value.
UNUSED_RELEASED_SUBSYSTEMS = {"wide-gmm": "wide-network", "narrow-hmm": "narrow-network"}


def load_speech_classifier(args, workers, progress):
    path = args.cache / "speech-classifier.safetensors"
    if not path.exists():
        from voxkin.training.speech_classifier import train_speech_classifier

        data_directory = merge_training_sets(args.speech, args.cache)
        classifier = train_speech_classifier(data_directory, workers=workers, progress=progress)
        path.write_bytes(serialize_arrays(classifier.to_state_dict()))
    return SpeechClassifier.from_state_dict(deserialize_arrays(path.read_bytes()))


def load_released_model():
    command = ["git", "show", RELEASED_MODEL]
    content = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, check=True).stdout
    return deserialize_model(content, RELEASED_MODEL)


def measure_released_model(model, args, workers, progress):
    """Return its trial sets, with a score of zero for `UNUSED_RELEASED_SUBSYSTEMS`."""
    names = [name for name in model.subsystems if name not in UNUSED_RELEASED_SUBSYSTEMS]
    trial_sets = measure_trial_sets(
        select_subsystems(model, names), args.speech, args.cache, progress, workers
    )
    for trial_set in trial_sets.values():
        for index, mode in enumerate(trial_set.modes):
            scores = dict(zip(names, TrialMeasurements.from_matrix(mode.measurements).scores.T, strict=True))
            scores |= {name: 0 * scores[other] for name, other in UNUSED_RELEASED_SUBSYSTEMS.items()}
            trial_set.modes[index] = replace_scores(
                mode, np.column_stack([scores[name] for name in model.subsystems])
            )
    return trial_sets


def fit_final_calibration(trial_sets, speech_directory):
    speaker_ids = set()
    for corpus in {get_corpus(name) for name in PROTOCOLS if trial_sets[name].modes[0].weight}:
        speaker_ids.update(load_protocol(speech_directory, corpus).trials.speakers[0])
    return replace(fit_without_corpus(trial_sets), speakers=hash_speaker_ids(speaker_ids))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speech", type=Path, help="the directory with the training sets and the protocols")
    parser.add_argument("cache", type=Path)
    parser.add_argument("--device", default="cpu", help="where to train")
    parser.add_argument("--threads", type=int)
    parser.add_argument(
        "--tables", nargs="*", choices=["builtin", "released"], default=["builtin", "released"]
    )
    parser.add_argument("--protocols", nargs="*", default=PROTOCOLS, help="the rows of the tables")
    args = parser.parse_args()
    workers = voxkin.Workers(args.threads)
    with show_progress() as progress:
        training_workers = voxkin.Workers(args.threads, args.device)
        model = assemble_model(
            voxkin.load_recipe("shipped"), args.speech, args.cache, training_workers, progress
        )
        classifier = load_speech_classifier(args, training_workers, progress)
        trial_sets = measure_trial_sets(model, args.speech, args.cache, progress, workers)
        model = model.with_calibration(fit_final_calibration(trial_sets, args.speech))
        model = model.with_speech_classifier(classifier)
        voxkin.save_model(model, BUILTIN_MODEL_PATH)

        with patch("voxkin.serialization.model_upgrade.RELEASED_FINGERPRINT", ""):  # without the upgrade
            released_model = load_released_model()
        released_sets = measure_released_model(released_model, args, workers, progress)
        upgrade = add_key_prefix(
            "calibration", fit_final_calibration(released_sets, args.speech).to_state_dict()
        )
        upgrade |= add_key_prefix("speech_classifier", classifier.to_state_dict())
        UPGRADE_PATH.write_bytes(serialize_arrays(upgrade))

        print(f"The built-in model's threshold is {model.calibration.threshold:.2f}.")
        print_threshold_table(trial_sets, args.protocols)
        if "builtin" in args.tables:
            print_table(model, trial_sets, args.speech, workers, progress, args.protocols)
        print("\nThe first release's model, upgraded:")
        print_threshold_table(released_sets, args.protocols)
        if "released" in args.tables:
            print_table(load_released_model(), released_sets, args.speech, workers, progress, args.protocols)


if __name__ == "__main__":
    main()
