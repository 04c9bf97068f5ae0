"""The tables of Toledano et al. (2008): Table 1, Table 2 and section 6."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from voxkin.arrays import StateDict
from voxkin.errors import InputError
from voxkin.experiments.experiment import Experiment
from voxkin.experiments.phrases import ENROLLMENT_PHRASE_COUNT
from voxkin.experiments.results import ConditionScores, ExperimentReport, build_error_curve
from voxkin.experiments.toledano_conditions import (
    PHONE_KEY_PREFIX,
    PHRASE_PROTOCOL,
    T_NORM_LEVELS,
    AdaptationSpec,
    ToledanoConditions,
)
from voxkin.progress import ProgressCallback, track_progress
from voxkin.reporting.plots import plot_score_boxes
from voxkin.systems.prompted.config import TextPromptedConfig
from voxkin.trials import Trials

MIN_ENROLLMENT_SIZE = 6
ENROLLMENT_SIZES = (MIN_ENROLLMENT_SIZE, 24, ENROLLMENT_PHRASE_COUNT)  # phrases
MLLR_CLASS_COUNTS = (1, 2, 4, 8, 16, 32)
# The gender codes of `Trials.get_gender_codes`
FEMALE = 1
MALE = 2

SpecsByMethod: TypeAlias = dict[str, AdaptationSpec]


class _CohortRow(NamedTuple):
    label: str  # as in the paper: G.I. is gender-independent, and G.D. is gender-dependent
    min_speakers_per_gender: int
    is_gender_dependent: bool


COHORT_ROWS = (
    _CohortRow("G.I. 10m + 10f", 10, is_gender_dependent=False),
    _CohortRow("G.D. 10m, 10f", 10, is_gender_dependent=True),
    _CohortRow("G.D. 30m, 30f", 30, is_gender_dependent=True),
    _CohortRow("G.D. all, jackknifed", 0, is_gender_dependent=True),
)


def reproduce_toledano(experiment: Experiment, report: ExperimentReport) -> None:
    """The number of components goes from 1 to 5, then in steps of 5 up to the recipe's `hmm.mixtures`."""
    assert isinstance(experiment.recipe, TextPromptedConfig)
    conditions = ToledanoConditions(experiment, experiment.recipe)
    component_counts = conditions.component_counts
    for num_components in track_progress(
        component_counts, experiment.progress, "Training HMMs", len(component_counts)
    ):
        conditions.get_aligner_and_tree(num_components)

    spec = _add_enrollment_tables(experiment, report, conditions)["mllr-map"]
    for name, protocol in experiment.protocols.items():
        t_norm_results = conditions.score_t_norm(name, spec)
        raw_scores = conditions.score_adaptation(name, None, spec)
        _add_t_norm_table(report, name, protocol.trials, spec, raw_scores, t_norm_results)
        _add_phone_table(report, name, t_norm_results)


def _build_grid(component_counts: list[int]) -> list[AdaptationSpec]:
    """Baum-Welch uses the five smallest HMMs, and MLLR uses those with five or more components."""
    grid = []
    for num_components in component_counts[:5]:
        grid += [AdaptationSpec("baum-welch", num_components, iterations) for iterations in (1, 4)]
    for num_components in component_counts[4:] or component_counts[-1:]:
        grid += [AdaptationSpec("mllr", num_components, mllr_classes=count) for count in MLLR_CLASS_COUNTS]
    return grid


def _build_method_specs(baum_welch_spec: AdaptationSpec, mllr_spec: AdaptationSpec) -> SpecsByMethod:
    return {
        "baum-welch": baum_welch_spec,
        "mllr": mllr_spec,
        "mllr-map": mllr_spec._replace(method="mllr-map"),
    }


def _search_grid(
    conditions: ToledanoConditions, grid: list[AdaptationSpec], progress: ProgressCallback
) -> dict[int, SpecsByMethod]:
    """Return each method's best spec by enrollment size. Raises `InputError` for unsuitable data."""
    trials = conditions.get_protocol(PHRASE_PROTOCOL).trials
    jobs = [(size, spec) for size in ENROLLMENT_SIZES for spec in grid]
    # In this order, consecutive jobs reuse the memoized probes and statistics.
    jobs.sort(key=lambda job: (job[1].num_components, job[0]))
    eers = {}
    for size, spec in track_progress(jobs, progress, "Table 1", len(jobs)):
        scores = conditions.score_adaptation(PHRASE_PROTOCOL, size, spec)
        if isinstance(scores, str):
            raise InputError(scores)
        eers[size, spec] = build_error_curve(trials, scores).eer()

    def select_best_spec(size: int, method: str) -> AdaptationSpec:
        return min((spec for spec in grid if spec.method == method), key=lambda spec: eers[size, spec])

    return {
        size: _build_method_specs(select_best_spec(size, "baum-welch"), select_best_spec(size, "mllr"))
        for size in ENROLLMENT_SIZES
    }


def _add_enrollment_tables(
    experiment: Experiment, report: ExperimentReport, conditions: ToledanoConditions
) -> SpecsByMethod:
    """Add Table 1 and its EER differences, and return each method's best spec for the smallest enrollment."""
    grid = _build_grid(conditions.component_counts)
    rows = []
    difference_rows = []
    notes = [
        "As in the paper, each cell is the best of its grid on these same trials, so the method with the "
        "larger grid is optimistically biased. MAP is applied after the best MLLR, and the last rows use "
        "the settings of the first row."
    ]
    try:
        specs_by_size = _search_grid(conditions, grid, experiment.progress)
    except InputError as error:
        selected_specs = _build_method_specs(grid[0], grid[-1])
        marker = report.add_footnote(str(error))
        rows += [[f"{size} phrases", marker, marker, marker] for size in ENROLLMENT_SIZES]
    else:
        selected_specs = specs_by_size[MIN_ENROLLMENT_SIZE]
        trials = conditions.get_protocol(PHRASE_PROTOCOL).trials
        plotted_scores = {}
        for size, specs in specs_by_size.items():
            scores = {
                method: conditions.score_adaptation(PHRASE_PROTOCOL, size, spec)
                for method, spec in specs.items()
            }
            cells = [f"{report.format_eer(trials, scores[method])}; {spec}" for method, spec in specs.items()]
            rows.append([f"{size} phrases", *cells])
            difference_rows.append([f"{size} phrases", *_format_method_differences(report, trials, scores)])
            for method in specs:
                if size == MIN_ENROLLMENT_SIZE or method != "mllr-map":
                    plotted_scores[f"{method}, {size}"] = scores[method]
        report.add_det_plot("Enrollment", trials, plotted_scores)
        if conditions.uses_held_out_speakers:
            notes.append(
                f"The phrases are from {len(trials.models)} speakers of DATA, who are held out of training."
            )

    for name, protocol in experiment.protocols.items():
        scores = {
            method: conditions.score_adaptation(name, None, spec) for method, spec in selected_specs.items()
        }
        cells = [report.format_eer(protocol.trials, method_scores) for method_scores in scores.values()]
        rows.append([f"{name}, full enrollment", *cells])
        difference_rows.append([name, *_format_method_differences(report, protocol.trials, scores)])
    report.add_table("Table 1: enrollment", ["Enrollment", "Baum-Welch", "MLLR", "MLLR + MAP"], rows, *notes)
    report.add_table(
        "Differences in EER, with a paired bootstrap",
        ["", "MLLR minus Baum-Welch", "MLLR + MAP minus MLLR"],
        difference_rows,
    )
    return selected_specs


def _format_method_differences(
    report: ExperimentReport, trials: Trials, scores: Mapping[str, ConditionScores]
) -> list[str]:
    return [
        report.format_eer(trials, scores["mllr"], baseline=scores["baum-welch"]),
        report.format_eer(trials, scores["mllr-map"], baseline=scores["mllr"]),
    ]


def _add_t_norm_table(
    report: ExperimentReport,
    protocol_name: str,
    trials: Trials,
    spec: AdaptationSpec,
    raw_scores: ConditionScores,
    t_norm_results: StateDict,
) -> None:
    claimed_genders, true_genders = trials.get_gender_codes()
    subset_masks = [(claimed_genders == gender) & (true_genders == gender) for gender in (MALE, FEMALE)]
    subset_masks.append(np.ones(len(trials), dtype=bool))

    def format_cells(scores: ConditionScores, utterance_level_scores: ConditionScores) -> list[str]:
        cells = []
        for mask in subset_masks:
            subset_scores = scores if isinstance(scores, str) else scores[mask]
            cells.append(report.format_eer(trials.select_trials(mask), subset_scores))
        for baseline in (raw_scores, utterance_level_scores):
            cells.append("" if scores is baseline else report.format_eer(trials, scores, baseline))
        return cells

    rows = [["None", "", *format_cells(raw_scores, raw_scores)]]
    for cohort, cohort_scores in zip(COHORT_ROWS, t_norm_results["scores"], strict=True):
        scores_by_level: list[ConditionScores] = list(cohort_scores)
        if t_norm_results["cohort_sizes"].min() < cohort.min_speakers_per_gender:
            reason = (
                f"DATA has fewer than {cohort.min_speakers_per_gender} speakers labeled with each gender."
            )
            scores_by_level = [reason] * len(T_NORM_LEVELS)
        elif cohort.is_gender_dependent and not claimed_genders.all():
            scores_by_level = [f"{protocol_name} does not give every model's gender."] * len(T_NORM_LEVELS)
        for level, scores in zip(T_NORM_LEVELS, scores_by_level, strict=True):
            rows.append([cohort.label, level, *format_cells(scores, scores_by_level[0])])
    report.add_table(
        f"Table 2: T-norm on {protocol_name}",
        ["Cohort", "Level", "Male", "Female", "All", "Minus no T-norm", "Minus utterance level"],
        rows,
        f"MLLR + MAP with {spec}. The jackknifed cohort is the protocol's other models. "
        "The other cohorts are from DATA.",
    )


def _add_phone_table(report: ExperimentReport, protocol_name: str, t_norm_results: StateDict) -> None:
    scores_by_phone = {
        key.removeprefix(PHONE_KEY_PREFIX): scores
        for key, scores in t_norm_results.items()
        if key.startswith(PHONE_KEY_PREFIX) and len(scores) > 1
    }
    if not scores_by_phone:
        return
    report.add_figure(plot_score_boxes("Impostor scores by phone", scores_by_phone))
    moments = sorted(
        (float(scores.mean()), float(scores.std()), phone) for phone, scores in scores_by_phone.items()
    )
    report.add_table(
        f"Section 6: impostor scores by phone on {protocol_name}",
        ["Phone", "Mean", "Standard deviation"],
        [[phone, f"{mean:.2f}", f"{std:.2f}"] for mean, std, phone in moments],
    )
