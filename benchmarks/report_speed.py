"""Time `voxkin report` on ten million trials, and compare the speed of the metrics with llreval."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import describe_machine, measure_best_times, print_table, run_voxkin
from llreval.quick_eval import tarnon_2_eer_cllr_mincllr

from voxkin.scoring.metrics import ErrorCurve

MODEL_COUNT = 1000
TEST_COUNT = 10_000


def compute_metrics(target_scores: np.ndarray, nontarget_scores: np.ndarray) -> tuple[float, ...]:
    curve = ErrorCurve(target_scores, nontarget_scores)
    return curve.hull_eer(), curve.cllr(), curve.min_cllr()


def time_metrics(target_count: int, nontarget_count: int, rng: np.random.Generator) -> list[str]:
    target_scores = rng.normal(3, 2, target_count)
    nontarget_scores = rng.normal(-3, 2, nontarget_count)
    times = measure_best_times(
        {
            "voxkin": partial(compute_metrics, target_scores, nontarget_scores),
            "llreval": partial(tarnon_2_eer_cllr_mincllr, target_scores, nontarget_scores),
        },
        rounds=2,
    )
    speedup = times["llreval"] / times["voxkin"]
    return [
        f"EER, Cllr and minimum Cllr of {target_count + nontarget_count:,} trials",
        f"{times['voxkin']:.3g} s; llreval {times['llreval']:.3g} s: {speedup:.1f}×",
    ]


def write_trials_and_scores(directory: Path, rng: np.random.Generator) -> None:
    """The scores list the models in reverse order, so that the reader has to match them to the trials."""
    test_ids = [f"segment{index:05}" for index in range(TEST_COUNT)]
    true_models = np.arange(TEST_COUNT) % MODEL_COUNT
    with (directory / "trials").open("w") as stream:
        for model in range(MODEL_COUNT):
            labels = np.where(true_models == model, "target", "nontarget").tolist()
            stream.writelines(
                f"model{model:04} {test} {label}\n" for test, label in zip(test_ids, labels, strict=True)
            )
    with (directory / "scores").open("w") as stream:
        for model in reversed(range(MODEL_COUNT)):
            scores = rng.normal(-3, 2, TEST_COUNT)
            scores[true_models == model] += 6
            stream.writelines(
                f"model{model:04} {test} {score:.5f}\n"
                for test, score in zip(test_ids, scores.tolist(), strict=True)
            )


def main() -> None:
    rng = np.random.default_rng(0)
    rows = [time_metrics(1000, 30_000, rng), time_metrics(100_000, 9_900_000, rng)]
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_trials_and_scores(directory, rng)
        process = run_voxkin("report", directory / "scores", directory / "trials", "--out", directory / "out")
    rows.append([f"`voxkin report` on {MODEL_COUNT * TEST_COUNT:,} trials", str(process)])
    print(describe_machine())
    print_table(["Job", "Result"], rows)


if __name__ == "__main__":
    main()
