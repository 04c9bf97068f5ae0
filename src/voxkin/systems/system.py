"""The `System` protocol, and the configuration that all systems share."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from voxkin.arrays import Seconds, StateDict
from voxkin.config_base import BaseConfig
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.augmentation import AugmentationConfig
from voxkin.frontend.features import FeatureConfig
from voxkin.scoring.normalisation import NormalizationMethod
from voxkin.scoring.scores import Scores, SegmentLevel

MAX_BATCH_SCORES = 1 << 22  # frames × models; bounds the memory of a long test against many models


class ScoreNormConfig(BaseConfig):
    """The `norm` table of a recipe. docs/recipes.md describes each field."""

    method: NormalizationMethod = "none"
    level: SegmentLevel = "utterance"
    by_gender: bool = False
    speakers: int = Field(default=60, ge=2, le=10_000)
    speaker_seconds: float = Field(default=30, gt=0)
    segments: int = Field(default=100, ge=2, le=10_000)
    segment_seconds: float = Field(default=4, gt=0)
    copies: int = Field(default=1, ge=1, le=20)
    spread_over: str = Field(default="", pattern=r"^[\w-]*$")
    best_share: float = Field(default=1, gt=0, le=1)
    nearest: int = Field(default=30, ge=2)
    shift: float = Field(default=0, ge=0, le=1)

    @property
    def needs_speakers(self) -> bool:
        """Whether the method scores each test against cohort speaker models, as T-norm does."""
        return self.method in ("t", "zt", "s", "as")

    @property
    def needs_segments(self) -> bool:
        """Whether the method scores each voiceprint against impostor segments, as Z-norm does."""
        return self.method not in ("none", "t")


class Recipe(BaseConfig):
    """The configuration of a whole model: one system, or a fusion of subsystems."""

    system: str

    def get_subsystem_configs(self) -> dict[str, "SystemConfig"]:
        """Return the config of each subsystem, by name."""
        raise NotImplementedError

    def get_fused_configs(self) -> dict[str, "SystemConfig"]:
        """Return the configs of the subsystems that score the speaker. The others only check the prompt."""
        return self.get_subsystem_configs()

    @property
    def max_bandwidth_hz(self) -> float:
        """The highest frequency that any subsystem uses."""
        return max(config.features.high_hz for config in self.get_subsystem_configs().values())

    @property
    def required_bandwidth_hz(self) -> float:
        """The bandwidth that every recording needs. It is 0 if all subsystems skip narrowband audio."""
        return compute_required_bandwidth_hz(list(self.get_subsystem_configs().values()))


class SystemConfig(Recipe):
    """The fields that the recipe of every single system has."""

    # The keys, or prefixes ending in a dot, that may be overridden after training.
    scoring_time_keys: ClassVar[tuple[str, ...]] = (
        "norm.method",
        "norm.level",
        "norm.by_gender",
        "norm.best_share",
        "norm.nearest",
        "norm.shift",
    )

    band: Literal["any", "wide", "narrow"] = "any"
    features: FeatureConfig = FeatureConfig()
    simulation: AugmentationConfig = AugmentationConfig()
    norm: ScoreNormConfig = ScoreNormConfig()

    def get_subsystem_configs(self) -> dict[str, "SystemConfig"]:
        return {"voice": self}


def compute_required_bandwidth_hz(configs: Sequence[SystemConfig]) -> float:
    """Return the highest feature frequency among the `configs` that are meant to score narrowband audio."""
    narrowband_configs = [config for config in configs if config.band == "narrow"]
    applicable_configs = narrowband_configs or [config for config in configs if config.band != "wide"]
    return max((config.features.high_hz for config in applicable_configs), default=0.0)


class SpeechRepresentation(Protocol):
    """What probes and voiceprints have in common."""

    @property
    def speech_seconds(self) -> Seconds: ...

    def to_state_dict(self) -> StateDict:
        """Return the arrays to store."""


Probe = TypeVar("Probe", bound=SpeechRepresentation)
Voiceprint = TypeVar("Voiceprint", bound=SpeechRepresentation)
Gallery = TypeVar("Gallery")


class System(Protocol[Probe, Voiceprint, Gallery]):
    """A speaker verification method. It is immutable, so any number of threads may share one."""

    @property
    def is_text_dependent(self) -> bool:
        """Whether the result of `extract_probe` depends on `text`."""

    def extract_probe(self, analysis: Analysis, text: str | None = None) -> Probe:
        """Compute everything about a recording that does not depend on the claimed speaker."""

    def enroll_speaker(
        self, probes: Sequence[Probe], previous_voiceprint: Voiceprint | None = None
    ) -> Voiceprint:
        """Return the voiceprint of `probes`, plus the speech in any `previous_voiceprint`."""

    def build_gallery(self, voiceprints: Sequence[Voiceprint]) -> Gallery:
        """Compute everything about `voiceprints` that does not depend on the test recording."""

    def score_probe(self, probe: Probe, gallery: Gallery, rows: ArrayLike | None = None) -> Scores:
        """Score `probe` against the voiceprints at `rows`, or all. No score depends on the other rows."""

    def to_state_dict(self) -> StateDict:
        """Return the trained parameters, for a model file."""

    def deserialize_probe(self, state: StateDict) -> Probe:
        """Invert a probe's `to_state_dict`."""

    def deserialize_voiceprint(self, state: StateDict) -> Voiceprint:
        """Invert a voiceprint's `to_state_dict`."""


AnySystem = System[Any, Any, Any]


def resolve_row_indices(row_count: int, rows: ArrayLike | None) -> NDArray[np.intp]:
    """Return `rows` as bounds-checked indices into a gallery of `row_count` voiceprints; None means all."""
    all_rows = np.arange(row_count)
    return all_rows if rows is None else all_rows[np.asarray(rows, dtype=int)]
