"""Measure the equal error rates of the GMM-UBM recipes, and the error rate of their gender detection."""

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import PROTOCOLS, build_parser, print_table

import voxkin
from voxkin.corpus.data_dir import read_dataset
from voxkin.frontend.analysis import Analysis
from voxkin.systems.gmm_ubm.system import GmmUbmSystem

GENDER_UBMS = ("cohorts.label=gender",)
GENDER_PROTOCOLS = ("read", "read-phone", "spelled", "spelled-phone")
# label, recipe, training overrides, scoring overrides
SYSTEMS = [
    ("`gmm-ubm`", "gmm-ubm", (), ()),
    ("`gmm-ubm`, full scoring", "gmm-ubm", (), ("top_terms=0",)),
    ("`gmm-ubm`, gender UBMs", "gmm-ubm", GENDER_UBMS, ()),
    ("`gmm-ubm`, gender UBMs, full scoring", "gmm-ubm", GENDER_UBMS, ("top_terms=0",)),
    ("`gmm-ubm-8k`", "gmm-ubm-8k", (), ()),
    ("`neiberg2001`", "neiberg2001", (), ()),
]


def train_model_once(
    speech_directory: Path, work_directory: Path, recipe_name: str, overrides: tuple[str, ...]
) -> Path:
    path = work_directory / "-".join([recipe_name, *overrides])
    if not path.exists():
        recipe = voxkin.load_recipe(recipe_name, overrides)
        voxkin.train(speech_directory / "background", recipe, path, calibration=False)
    return path


def measure_eers(speech_directory: Path, work_directory: Path) -> Iterator[list[str]]:
    for label, recipe_name, training_overrides, scoring_overrides in SYSTEMS:
        path = train_model_once(speech_directory, work_directory, recipe_name, training_overrides)
        model = voxkin.load_model(path, scoring_overrides)
        row = [label]
        for protocol in PROTOCOLS:
            eer = voxkin.evaluate(speech_directory / protocol, model, work_directory).eer
            assert eer is not None
            row.append(f"{100 * eer:.2f}")
        yield row


def measure_gender_errors(speech_directory: Path, work_directory: Path) -> Iterator[list[str]]:
    for recipe_name, overrides in [("gmm-ubm", GENDER_UBMS), ("neiberg2001", ())]:
        path = train_model_once(speech_directory, work_directory, recipe_name, overrides)
        system = voxkin.load_model(path).system
        assert isinstance(system, GmmUbmSystem)
        row = [f"`{recipe_name}`"]
        for protocol in GENDER_PROTOCOLS:
            dataset = read_dataset(speech_directory / protocol / "test")
            genders = dataset.read_labels("gender")
            error_count = 0
            for utterance in dataset.utterances:
                probe = system.extract_probe(Analysis(utterance.recording.read()))
                if system.labels[probe.ubm_index] != genders[utterance.id]:
                    error_count += 1
            test_count = len(dataset.utterances)
            row.append(f"{100 * error_count / test_count:.1f} % of {test_count:,}")
        yield row


def main() -> None:
    speech_directory = build_parser(__doc__).parse_args().speech
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as directory:
        print_table(["EER, %", *PROTOCOLS], measure_eers(speech_directory, Path(directory)))
        print_table(
            ["Gender errors", *GENDER_PROTOCOLS], measure_gender_errors(speech_directory, Path(directory))
        )


if __name__ == "__main__":
    main()
