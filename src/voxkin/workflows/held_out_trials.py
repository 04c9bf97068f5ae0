"""Impostor trials among speakers whom neither a model nor its calibration has seen, and their FAR."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from voxkin.corpus.protocol import Protocol
from voxkin.inference.model import Model
from voxkin.kernels.executor import Workers
from voxkin.progress import ProgressCallback, prefix_progress
from voxkin.scoring.calibration import Calibration, LabeledTrials
from voxkin.scoring.held_out import compute_impostor_llrs
from voxkin.workflows.calibrate import measure_simulations
from voxkin.workflows.simulated_trials import (
    SimulatedProtocol,
    simulate_long_tests,
    simulate_shared_channels,
    simulate_shared_telephones,
    simulate_unfamiliar_speech,
)

Simulations = Mapping[str, Callable[[Protocol], Iterator[SimulatedProtocol]]]

SIMULATIONS: Simulations = {
    "as recorded": lambda protocol: iter([SimulatedProtocol(protocol)]),
    "tests of 10 to 30 s": simulate_long_tests,
    "a shared noise or room": simulate_shared_channels,
    "a shared telephone": simulate_shared_telephones,
}
MISMATCH_SIMULATIONS: Simulations = {"unfamiliar speech": simulate_unfamiliar_speech}


@dataclass(frozen=True)
class HeldOutCondition:
    """The same-sex impostor trials of one condition, and the fraction of them that reach the threshold."""

    name: str
    trial_count: int
    false_accept_rate: float


def measure_held_out_trials(
    model: Model,
    protocol: Protocol,
    workers: Workers,
    progress: ProgressCallback,
    simulations: Simulations = SIMULATIONS,
) -> dict[str, LabeledTrials]:
    """Return the trials of `protocol` in each of `simulations`, without transcripts."""
    trial_sets = {}
    for name, simulate in simulations.items():
        stage_progress = prefix_progress(progress, f"Held out, {name}")
        trial_sets[name] = measure_simulations(model, simulate(protocol), 1, workers, stage_progress)[0]
    return trial_sets


def summarize_held_out_trials(
    calibration: Calibration, trial_sets: Mapping[str, LabeledTrials]
) -> list[HeldOutCondition]:
    """Return the FAR of each set that has a calibrated impostor trial."""
    conditions = []
    for name, trial_set in trial_sets.items():
        llrs = compute_impostor_llrs(calibration, trial_set)
        if len(llrs):
            conditions.append(
                HeldOutCondition(name, len(llrs), float(np.mean(llrs >= calibration.threshold)))
            )
    return conditions
