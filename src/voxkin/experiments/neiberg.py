"""The tables of Neiberg (2001), chapter 5. Each protocol takes the role of one of the thesis's subsets."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from voxkin.experiments.experiment import Experiment
from voxkin.experiments.neiberg_conditions import EXTRA_EM_ITERATIONS, NeibergConditions, UbmSpec
from voxkin.experiments.results import ConditionScores, ExperimentReport, build_error_curve
from voxkin.scoring.speaker_errors import count_speaker_errors
from voxkin.systems.gmm_ubm.config import GmmUbmConfig
from voxkin.trials import Trials

MAP_UPDATES = ("w", "m", "v", "wm", "wv", "mv", "wmv")

LabeledScores: TypeAlias = dict[str, ConditionScores]  # by column label


class _UbmSizes(NamedTuple):
    """Numbers of components, relative to the recipe's `terms`."""

    quarter: int
    half: int
    default: int
    double: int


def reproduce_neiberg(experiment: Experiment, report: ExperimentReport) -> None:
    assert isinstance(experiment.recipe, GmmUbmConfig)
    conditions = NeibergConditions(experiment, experiment.recipe)
    trials = {name: protocol.trials for name, protocol in experiment.protocols.items()}
    default_size = experiment.recipe.terms
    sizes = _UbmSizes(max(default_size // 4, 1), max(default_size // 2, 1), default_size, 2 * default_size)

    update_scores = {
        (name, size): {update: conditions.score_gmm(name, UbmSpec(size), update) for update in MAP_UPDATES}
        for size in (sizes.quarter, sizes.default)
        for name in trials
    }
    size_scores = {
        name: {str(size): conditions.score_gmm(name, UbmSpec(size)) for size in sizes} for name in trials
    }
    extended_label = f"{sizes.double}, {EXTRA_EM_ITERATIONS} more iterations"
    extended_ubm = UbmSpec(sizes.double, extra_iterations=EXTRA_EM_ITERATIONS)
    for name in trials:
        size_scores[name][extended_label] = conditions.score_gmm(name, extended_ubm)
        report.add_det_plot(f"Components: {name}", trials[name], size_scores[name])
        report.add_det_plot(f"Adapted parameters: {name}", trials[name], update_scores[name, sizes.default])
    _add_eer_table(report, "Table 5.1: number of components", trials, size_scores)
    update_rows = [
        [f"{name}, {size}", *(report.format_eer(trials[name], scores) for scores in labeled_scores.values())]
        for (name, size), labeled_scores in update_scores.items()
    ]
    report.add_table("Table 5.2: adapted parameters", ["Protocol, components", *MAP_UPDATES], update_rows)

    system_scores = {name: _score_systems(conditions, name, sizes.default) for name in trials}
    _add_eer_table(report, "Z-norm (5.3), a digit UBM, and the word HMM (5.4)", trials, system_scores)
    speaker_error_rows = []
    for name in trials:
        report.add_det_plot(f"Systems: {name}", trials[name], system_scores[name])
        speaker_error_rows += _build_speaker_error_rows(report, name, trials[name], system_scores[name])
    report.add_table(
        "Table 5.3: goats, wolves and lambs, in percent",
        ["System", "Goats", "Wolves", "Lambs"],
        speaker_error_rows,
    )

    all_scores = {
        name: size_scores[name] | update_scores[name, sizes.default] | system_scores[name] for name in trials
    }
    # Each row has a label, and the column labels of the condition and of its baseline.
    comparisons = [
        (f"{sizes.default} minus {sizes.quarter} components", str(sizes.default), str(sizes.quarter)),
        (f"{sizes.double} minus {sizes.default} components", str(sizes.double), str(sizes.default)),
        ("More iterations", extended_label, str(sizes.double)),
        ("wmv minus m", "wmv", "m"),
        *((f"{system} minus GMM", system, "GMM") for system in ("Z-norm", "Digit UBM", "Word HMM")),
    ]
    difference_rows = []
    for label, condition, baseline in comparisons:
        differences = [
            report.format_eer(trials[name], scores[condition], scores[baseline])
            for name, scores in all_scores.items()
        ]
        difference_rows.append([label, *differences])
    report.add_table("Differences in EER, with a paired bootstrap", ["", *trials], difference_rows)


def _score_systems(conditions: NeibergConditions, protocol_name: str, num_components: int) -> LabeledScores:
    return {
        "GMM": conditions.score_gmm(protocol_name, UbmSpec(num_components)),
        "Z-norm": conditions.score_z_norm(protocol_name),
        "Digit UBM": conditions.score_gmm(protocol_name, UbmSpec(num_components, training_subset="digits")),
        "Word HMM": conditions.score_word_hmm(protocol_name),
    }


def _add_eer_table(
    report: ExperimentReport,
    title: str,
    trials: Mapping[str, Trials],
    scores_by_protocol: Mapping[str, LabeledScores],
) -> None:
    """Add a table with a row for each protocol and a column for each condition."""
    rows = [
        [name, *(report.format_eer(trials[name], scores) for scores in labeled_scores.values())]
        for name, labeled_scores in scores_by_protocol.items()
    ]
    column_labels = next(iter(scores_by_protocol.values()))
    report.add_table(title, ["Protocol", *column_labels], rows)


def _build_speaker_error_rows(
    report: ExperimentReport, protocol_name: str, trials: Trials, system_scores: LabeledScores
) -> list[list[str]]:
    """Give the percentage and number of speakers who account for half of the errors at the EER threshold."""
    rows = []
    summaries = []
    for system in ("Word HMM", "GMM"):
        scores = system_scores[system]
        if isinstance(scores, str):
            cells = [report.add_footnote(scores)] * 3
        else:
            threshold = build_error_curve(trials, scores).find_eer_threshold()
            summary = count_speaker_errors(trials, scores >= threshold)
            summaries.append(summary)
            cells = [
                f"{100 * counts.share:.0f} ({len(counts.errors)})"
                for counts in (summary.goats, summary.wolves, summary.lambs)
            ]
        rows.append([f"{system}, {protocol_name}", *cells])
    if len(summaries) == 2:
        overlap = summaries[0].find_overlap(summaries[1])
        rows.append([f"In both, {protocol_name}", *(f"({len(speakers)})" for speakers in overlap.values())])
    return rows
