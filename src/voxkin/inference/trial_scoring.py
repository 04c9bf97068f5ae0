"""Scoring one probe against rows of a gallery: the speaker with each subsystem, and the prompt."""

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from voxkin.alignment.prompt_check import PromptCheck
from voxkin.arrays import Mask
from voxkin.checks.base import PromptMatch
from voxkin.checks.prompt import build_extra_speech_match
from voxkin.inference.bandwidth import count_narrowband_sides, select_subsystems
from voxkin.inference.probe import Gallery, Probe
from voxkin.scoring.measurements import TrialMeasurements

if TYPE_CHECKING:
    from voxkin.inference.model import Model

UNSCORED_PROMPT = PromptMatch(PromptCheck.from_failure("no speech to check"), threshold=math.inf)


def measure_trials(
    model: "Model", probe: Probe, gallery: Gallery, rows: NDArray[np.intp]
) -> TrialMeasurements:
    """Score each row with the subsystems that suit its bandwidth, and collect its quality measures."""
    trial_count = len(rows)
    enrollment_seconds = gallery.speech_seconds[rows]
    narrowband_sides = count_narrowband_sides(
        probe.quality, enrollment_seconds, gallery.wideband_seconds[rows]
    )
    selections = _select_trials(model, probe, gallery, rows)

    scores = np.full((trial_count, len(model.subsystems)), np.nan)
    for column, (name, subsystem) in enumerate(model.subsystems.items()):
        is_scored = selections[name]
        if name in model.fused_names and is_scored.any():
            scores[is_scored, column] = subsystem.score_probe(
                probe.get_subsystem_probe(subsystem),
                gallery.get_subsystem_gallery(name, subsystem),
                gallery.subsystem_rows[name][rows[is_scored]],
            )

    is_mixed_bandwidth = narrowband_sides == 1
    is_test_band_limited = (narrowband_sides == 0) & probe.quality.is_band_limited
    # A model that needs the upper band scores any two recordings without it as similar, so such trials are
    # calibrated separately. For other models the bandwidth makes no difference.
    if not model.needs_upper_band:
        narrowband_sides = np.zeros_like(narrowband_sides)
    has_prompt = model.is_score_text_dependent and probe.text is not None
    return TrialMeasurements(
        scores=scores,
        test_seconds=np.full(trial_count, probe.quality.speech_seconds, float),
        enrollment_seconds=enrollment_seconds,
        test_snr_db=np.full(trial_count, probe.quality.snr_db, float),
        enrollment_snr_db=gallery.snr_db[rows],
        narrowband_sides=narrowband_sides.astype(float),
        is_mixed_bandwidth=is_mixed_bandwidth.astype(float),
        has_prompt=np.full(trial_count, has_prompt, float),
        is_test_band_limited=is_test_band_limited.astype(float),
    )


def score_prompts(
    model: "Model", probe: Probe, gallery: Gallery, rows: NDArray[np.intp]
) -> list[PromptMatch | None]:
    """Score the prompt for each row, with a text-prompted subsystem that suits its bandwidth."""
    if probe.text is None or not model.is_text_dependent:
        return [None] * len(rows)
    if probe.is_text_too_short:
        return [build_extra_speech_match(probe)] * len(rows)
    matches: list[PromptMatch | None] = [UNSCORED_PROMPT] * len(rows)
    selections = _select_trials(model, probe, gallery, rows)
    for name, system in reversed(model.prompted_systems.items()):  # the last one that suits a trial checks it
        is_pending = np.array([match is UNSCORED_PROMPT for match in matches], bool)
        trial_indices = np.flatnonzero(selections[name] & is_pending)
        if not len(trial_indices):
            continue
        if system.network_checker is not None:
            prompt_graph = system.get_prompt_graph(probe.analysis, probe.text)
            results = [system.network_checker.check_prompt(probe.analysis, prompt_graph)] * len(trial_indices)
        else:
            subsystem = model.subsystems[name]
            results = system.check_prompt(
                probe.get_subsystem_probe(subsystem).system_probe,
                gallery.get_subsystem_gallery(name, subsystem).system_gallery,
                gallery.subsystem_rows[name][rows[trial_indices]],
            )
        for trial_index, result in zip(trial_indices, results, strict=True):
            matches[trial_index] = PromptMatch(result, system.recipe.check.threshold)
    return matches


def _select_trials(model: "Model", probe: Probe, gallery: Gallery, rows: NDArray[np.intp]) -> dict[str, Mask]:
    """Return, for each subsystem, which `rows` suit its bandwidth and have speech on both sides."""
    narrowband_sides = count_narrowband_sides(
        probe.quality, gallery.speech_seconds[rows], gallery.wideband_seconds[rows]
    )
    selections = select_subsystems(model.bandwidths, narrowband_sides)
    has_speech = probe.quality.speech_seconds > 0
    return {
        name: selections[name] & (gallery.subsystem_rows[name][rows] >= 0) & has_speech
        for name in model.subsystems
    }
