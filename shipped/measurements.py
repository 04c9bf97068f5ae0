"""The trial sets that the built-in model is calibrated on, and each subsystem's cached scores on them."""

import pickle
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import voxkin
from voxkin.arrays import split_by_prefix
from voxkin.corpus.protocol import read_protocol
from voxkin.inference.fingerprints import compute_digest
from voxkin.progress import prefix_progress
from voxkin.scoring.measurements import TrialMeasurements
from voxkin.workflows.calibrate import SIMULATION_WEIGHT, measure_simulations
from voxkin.workflows.simulated_trials import (
    SimulatedProtocol,
    simulate_band_limits,
    simulate_long_tests,
    simulate_mixed_bandwidths,
    simulate_shared_channels,
)

PROTOCOLS = [
    *("read", "read-degraded", "read-shared", "calls", "german", "accented", "spelled", "words", "digits"),
    *(f"{name}-phone" for name in ("read", "german", "accented", "spelled", "words", "digits")),
    # Wideband enrollment with the tests of the telephone twin.
    *(f"{name}-to-phone" for name in ("read", "german", "spelled")),
]
SIMULATIONS = {
    "shared": (simulate_shared_channels, ("read", "calls", "german", "german-phone", "accented", "spelled")),
    "mixed": (simulate_mixed_bandwidths, ("read", "german", "accented")),
    "band-limited": (simulate_band_limits, ("read", "german", "accented")),
    "long": (simulate_long_tests, ("read", "calls", "german", "accented", "read-phone", "german-phone")),
}
# Corpora that cross sessions count most. The license of `digits` keeps it out of anything that ships.
CORPUS_WEIGHTS = {"read": 4, "calls": 8, "german": 4, "accented": 1, "spelled": 1, "words": 1, "digits": 0}


class TrialSet(NamedTuple):
    corpus: str
    modes: list  # `LabeledTrials` without transcripts, then with them if the protocol has any


def get_corpus(protocol_name):
    return protocol_name.partition("-")[0]


def load_protocol(speech_directory, name):
    corpus, separator, _ = name.partition("-to-phone")
    if not separator:
        return read_protocol(speech_directory / name)
    wideband_enrollment = read_protocol(speech_directory / corpus).enroll
    return replace(read_protocol(speech_directory / f"{corpus}-phone"), enroll=wideband_enrollment)


def measure_trial_sets(model, speech_directory, cache_directory, progress, workers=None):
    """Return a `TrialSet` for each of `PROTOCOLS`, and for each simulation as `PROTOCOL (SIMULATION)`."""
    cache = _ScoreCache(model, cache_directory, workers or voxkin.Workers())
    trial_sets = {}

    def add_trial_set(label, name, simulate):
        simulations = simulate(load_protocol(speech_directory, name))
        modes = cache.measure_simulations(label, simulations, prefix_progress(progress, label))
        is_simulated = label != name
        weight = CORPUS_WEIGHTS[get_corpus(name)] * (SIMULATION_WEIGHT if is_simulated else 1)
        modes = [mode._replace(weight=weight, is_simulated=is_simulated) for mode in modes]
        trial_sets[label] = TrialSet(get_corpus(name), modes)

    for name in PROTOCOLS:
        add_trial_set(name, name, lambda protocol: [SimulatedProtocol(protocol)])
    for kind, (simulate, names) in SIMULATIONS.items():
        for name in names:
            add_trial_set(f"{name} ({kind})", name, simulate)
    return trial_sets


class _ScoreCache:
    """One file for each subsystem and trial set, so that a new subsystem does not rescore the others."""

    def __init__(self, model, directory, workers):
        self.model = model
        self.directory = directory
        self.workers = workers
        states = split_by_prefix(split_by_prefix(model.state_dict)["parts"])
        configs = model.recipe.get_subsystem_configs()
        self.digests = {
            name: compute_digest([configs[name].band, configs[name].norm.model_dump()], states[name])[:16]
            for name in model.subsystems
        }

    def measure_simulations(self, label, simulations, progress):
        paths = {name: self.directory / f"{label} {digest}.pickle" for name, digest in self.digests.items()}
        missing_names = [name for name, path in paths.items() if not path.exists()]
        if missing_names:
            view = select_subsystems(self.model, missing_names)
            modes = measure_simulations(view, simulations, 1, self.workers, progress)
            for column, name in enumerate(missing_names):
                paths[name].write_bytes(pickle.dumps([_select_score_column(mode, column) for mode in modes]))

        modes_by_subsystem = [pickle.loads(path.read_bytes()) for path in paths.values()]
        merged_modes = []
        # A text-independent subsystem has only the first mode if it was scored alone.
        for index, mode in enumerate(max(modes_by_subsystem, key=len)):
            columns = [_get_scores(modes[min(index, len(modes) - 1)]) for modes in modes_by_subsystem]
            merged_modes.append(replace_scores(mode, np.hstack(columns)))
        return merged_modes


def select_subsystems(model, names):
    """Return a view of `model` that scores with `names` alone, on the same trials as in the whole model."""
    view = copy(model)
    view.subsystems = {name: model.subsystems[name] for name in names}
    view.prompted_systems = {name: system for name, system in model.prompted_systems.items() if name in names}
    return view


def replace_scores(labeled_trials, scores):
    measurements = TrialMeasurements.from_matrix(labeled_trials.measurements)._replace(scores=scores)
    return labeled_trials._replace(measurements=measurements.to_matrix())


def _get_scores(labeled_trials):
    return TrialMeasurements.from_matrix(labeled_trials.measurements).scores


def _select_score_column(labeled_trials, column):
    return replace_scores(labeled_trials, _get_scores(labeled_trials)[:, [column]])
