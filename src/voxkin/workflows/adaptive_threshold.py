"""Scoring enrollment speech against other speakers, and raising the threshold from those scores.

`Verifier` and `evaluate` share these functions, so an evaluation gives the decisions that a store would.
"""

import hashlib
import heapq
from collections.abc import Iterable, Sequence

import numpy as np

from voxkin.inference.decision_threshold import compute_threshold
from voxkin.inference.model import Model
from voxkin.inference.probe import Gallery, Probe
from voxkin.scoring.measurements import TrialMeasurements
from voxkin.scoring.store_threshold import ImpostorScores, estimate_threshold_increase
from voxkin.scoring.thresholds import threshold_to_far
from voxkin.store.impostor_trials import ImpostorRecord, ImpostorVersion, compute_sampling_key
from voxkin.store.store import Store

MAX_PEER_COUNT = 16  # the other speakers that one enrollment is scored against, for each model
MAX_SEGMENT_COUNT = 8  # for each pair of speakers
MAX_CACHED_INCREASES = 16

STORED_DTYPE = np.dtype("<f4")
# Records from a release with other measurement columns are ignored, because they would be misread.
MEASUREMENT_LAYOUT = hashlib.sha256(" ".join(TrialMeasurements._fields).encode()).hexdigest()[:16]


class AdaptiveThreshold:
    """The threshold in force in `store`. It is thread-safe, and follows the writes of other processes."""

    def __init__(self, store: Store, default_model: Model, target_far: float | None) -> None:
        self._store = store
        self._default_model = default_model
        self._target_far = target_far
        self._increases: dict[tuple[object, ...], float] = {}

    def get_threshold(self, model: Model, version: ImpostorVersion, speaker_count: float = 1) -> float | None:
        """Return `compute_threshold` plus the store's increase, or None if `model` is not calibrated.

        `version` is the store's current one. The increase is estimated again only if that has changed.
        """
        threshold = compute_threshold(model, self._target_far, speaker_count)
        if threshold is None:
            return None
        # The calibration is part of the key, because models that differ in it can share a fingerprint.
        key = (version, model.fingerprint, model.calibration, speaker_count)
        increase = self._increases.get(key)
        if increase is None:
            increase = self._estimate_increase(model, speaker_count)
            if len(self._increases) >= MAX_CACHED_INCREASES:
                self._increases = {}
            if self._store.read_impostor_version() == version:
                self._increases[key] = increase
        return threshold + increase

    def _estimate_increase(self, model: Model, speaker_count: float) -> float:
        records = self._store.read_impostor_records()
        has_own_records = any(
            (record.fingerprint, record.layout) == (model.fingerprint, MEASUREMENT_LAYOUT)
            for record in records
        )
        scoring_model = model if has_own_records else self._default_model
        return compute_threshold_increase(scoring_model, records, self._target_far, speaker_count)


def compute_threshold_increase(
    model: Model, records: Iterable[ImpostorRecord], target_far: float | None, speaker_count: float = 1
) -> float:
    """Return the amount that those of `records` which `model` measured add to `compute_threshold`."""
    calibration = model.calibration
    if calibration is None:
        return 0.0
    overall_far = target_far or threshold_to_far(calibration.threshold, calibration.table)
    per_speaker_far = overall_far / speaker_count
    return estimate_threshold_increase(calibrate_records(model, records), calibration.table, per_speaker_far)


def calibrate_records(model: Model, records: Iterable[ImpostorRecord]) -> ImpostorScores:
    """Return the LLRs, under the current calibration, of those of `records` that `model` measured."""
    row_bytes = get_measurement_row_bytes(model)
    usable_records = [
        record
        for record in records
        if (record.fingerprint, record.layout) == (model.fingerprint, MEASUREMENT_LAYOUT)
        and record.measurements
        and len(record.measurements) % row_bytes == 0
    ]
    if model.calibration is None or not usable_records:
        return ImpostorScores(np.zeros(0), np.zeros((0, 2), np.int64))

    content = b"".join(record.measurements for record in usable_records)
    measurements = np.frombuffer(content, STORED_DTYPE).reshape(len(content) // row_bytes, -1).astype(float)
    llrs = model.calibration.compute_llrs(measurements)
    speaker_indices: dict[str, int] = {}
    record_speakers = [
        [speaker_indices.setdefault(name, len(speaker_indices)) for name in record.names]
        for record in usable_records
    ]
    row_counts = [len(record.measurements) // row_bytes for record in usable_records]
    speaker_pairs = np.repeat(record_speakers, row_counts, axis=0)
    is_scored = ~np.isnan(TrialMeasurements.from_matrix(measurements).scores).all(axis=1)
    is_usable = is_scored & np.isfinite(llrs)
    return ImpostorScores(llrs[is_usable], speaker_pairs[is_usable])


def select_peers(name: str, other_names: Iterable[str]) -> list[str]:
    """Return a pseudorandom sample of `other_names`. The nearest speakers would bias the estimate upward."""
    return heapq.nsmallest(MAX_PEER_COUNT, other_names, key=lambda other: compute_sampling_key(name, other))


def measure_impostor_trials(
    model: Model,
    name: str,
    segments: Sequence[Probe],
    gallery: Gallery,
    peer_rows: dict[str, int],
) -> list[ImpostorRecord]:
    """Score the speaker `name`'s `segments` against each peer, whose row in `gallery` is in `peer_rows`."""
    if not segments or not peer_rows:
        return []
    rows = list(peer_rows.values())
    matrices = [model.compute_trial_measurements(segment, gallery, rows) for segment in segments]
    measurements = np.stack(matrices, axis=1).astype(STORED_DTYPE)  # (peers, segments, columns)
    return [
        ImpostorRecord(name, peer_name, model.fingerprint, MEASUREMENT_LAYOUT, peer_measurements.tobytes())
        for peer_name, peer_measurements in zip(peer_rows, measurements, strict=True)
    ]


def get_measurement_row_bytes(model: Model) -> int:
    """Return the stored size of one trial: a score for each subsystem, then the quality measures."""
    quality_column_count = len(TrialMeasurements._fields) - 1
    return STORED_DTYPE.itemsize * (len(model.subsystems) + quality_column_count)
