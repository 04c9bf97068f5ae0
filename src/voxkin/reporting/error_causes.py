"""The report's tables of verdicts by cause, and of errors by recording condition."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from voxkin.reporting.page import HtmlPage
from voxkin.reporting.systems import format_error_rate, format_percent
from voxkin.scoring.breakdown import GroupErrors

MIN_EER_TRIAL_COUNT = 30  # of each class. With fewer, an EER of 0 % is common and means little.
CLASS_LABELS = {"target": "Target", "nontarget": "Non-target", "target_wrong": "Target, wrong prompt"}
ACCEPTED = "Accepted"
REJECTED_BY_VOICE = "Rejected by the voice"
REJECTED_BY_PROMPT = "Rejected by the prompt"
REJECTION_CAUSES = {
    "voice_mismatch": REJECTED_BY_VOICE,
    "insufficient_evidence": REJECTED_BY_VOICE,
    "prompt_mismatch": REJECTED_BY_PROMPT,
}
CONDITION_LABELS = {
    "test_seconds": "Test speech duration",
    "enrollment_seconds": "Enrollment speech duration",
    "test_snr_db": "Test SNR",
    "bandwidth": "Bandwidth of test and enrollment",
}


class ErrorCauses(NamedTuple):
    verdict_counts: Mapping[str, Mapping[str, Mapping[str, int]]]  # by class, decision and reason code
    condition_errors: Mapping[str, Mapping[str, GroupErrors]]  # by condition and range
    has_prompts: bool


def add_error_cause_tables(page: HtmlPage, causes: ErrorCauses) -> None:
    _add_verdict_table(page, causes)
    if causes.condition_errors:
        _add_condition_table(page, causes)


def _add_verdict_table(page: HtmlPage, causes: ErrorCauses) -> None:
    cause_counts = {
        trial_class: _count_causes(counts) for trial_class, counts in causes.verdict_counts.items()
    }
    main_causes = [ACCEPTED, REJECTED_BY_VOICE]
    if causes.has_prompts:
        main_causes.append(REJECTED_BY_PROMPT)
    other_causes = {cause for counts in cause_counts.values() for cause in counts} - set(main_causes)
    rows = []
    for cause in (*main_causes, *sorted(other_causes)):
        cells = [
            format_error_rate(counts[cause] / counts.total(), counts.total())
            for counts in cause_counts.values()
        ]
        rows.append([cause, *cells])
    page.add_heading("Verdicts by cause")
    page.add_table(["Verdict", *(CLASS_LABELS[trial_class] for trial_class in cause_counts)], rows)
    page.add_paragraph(
        "A reject by the voice has a score below the threshold, whatever its words. A reject by the prompt "
        "has a score that would be accepted, and the wrong words."
        if causes.has_prompts
        else "No prompt was checked."
    )


def _count_causes(counts_by_decision: Mapping[str, Mapping[str, int]]) -> Counter[str]:
    cause_counts: Counter[str] = Counter()
    for decision, counts_by_code in counts_by_decision.items():
        for reason_code, count in counts_by_code.items():
            cause_counts[_get_cause(decision, reason_code)] += count
    return cause_counts


def _get_cause(decision: str, reason_code: str) -> str:
    if decision == "accept":
        return ACCEPTED
    if decision == "undecided":
        return f"Undecided: {reason_code}"
    return REJECTION_CAUSES.get(reason_code, f"Rejected: {reason_code}")


def _add_condition_table(page: HtmlPage, causes: ErrorCauses) -> None:
    page.add_heading("Errors by duration, SNR and bandwidth")
    page.add_paragraph(
        "The FAR and the FRR are those of the operating point. Each EER has its own threshold. "
        "Narrowband is telephone speech, whatever its sample rate."
    )
    rows = []
    for condition, groups in causes.condition_errors.items():
        for index, (label, errors) in enumerate(groups.items()):
            far = format_error_rate(errors.false_accept_rate, errors.nontarget_trials)
            frr = format_error_rate(errors.false_reject_rate, errors.target_trials)
            condition_label = CONDITION_LABELS[condition] if index == 0 else ""
            has_enough_trials = min(errors.target_trials, errors.nontarget_trials) >= MIN_EER_TRIAL_COUNT
            eer = format_percent(errors.eer) if has_enough_trials else "too few trials"
            rows.append([condition_label, label, far, frr, eer])
    page.add_table(["Condition", "Range", "FAR", "FRR", "EER"], rows)
