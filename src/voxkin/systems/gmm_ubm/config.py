"""The configuration of a GMM-UBM system. docs/recipes.md describes each field."""

from typing import ClassVar, Literal

from pydantic import Field

from voxkin.alignment.aligner import AlignerConfig
from voxkin.config_base import BaseConfig
from voxkin.models.adaptation import MapSettings
from voxkin.models.em import EmSettings
from voxkin.models.vq import VqSettings
from voxkin.systems.system import SystemConfig


class UbmGroupConfig(BaseConfig):
    """The `cohorts` table: one UBM per group of speakers. It is unrelated to the normalization cohort."""

    label: str = Field(default="", pattern=r"^[\w-]*$")
    choose: Literal["enrolment", "enrolment-and-test"] = "enrolment-and-test"
    assign_terms: int = Field(default=64, ge=1, le=16_384)


class GmmUbmConfig(SystemConfig):
    scoring_time_keys: ClassVar[tuple[str, ...]] = (
        *SystemConfig.scoring_time_keys,
        "map.",
        "top_terms",
        "cohorts.choose",
    )

    system: Literal["gmm-ubm"] = "gmm-ubm"
    terms: int = Field(default=512, ge=1, le=16_384)
    top_terms: int = Field(default=5, ge=0, le=256)
    aligner: AlignerConfig | None = None
    vq: VqSettings = VqSettings()
    em: EmSettings = EmSettings(sample_frames=1_500_000, variance_floor=0.01, floor_kind="relative")
    cohorts: UbmGroupConfig = UbmGroupConfig()
    map: MapSettings = MapSettings()
