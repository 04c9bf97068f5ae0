"""The configuration of a text-prompted system. docs/recipes.md describes each field."""

from typing import ClassVar, Literal

from pydantic import Field

from voxkin.alignment.aligner import AlignerConfig
from voxkin.alignment.prompt_check import PromptCheckConfig
from voxkin.config_base import BaseConfig
from voxkin.frontend.features import FeatureConfig
from voxkin.models.baum_welch import BaumWelchConfig
from voxkin.models.classifier import ClassifierConfig
from voxkin.systems.prompted.enrollment import EnrollmentConfig
from voxkin.systems.system import ScoreNormConfig, SystemConfig


class ScoringConfig(BaseConfig):
    alignment: Literal["shared", "separate"] = "shared"
    top_terms: int = Field(default=4, ge=1, le=256)
    silence: bool = False
    worst_frame: float = Field(default=1, ge=0)


class TextPromptedConfig(AlignerConfig, SystemConfig):
    scoring_time_keys: ClassVar[tuple[str, ...]] = (
        *SystemConfig.scoring_time_keys,
        "enrolment.relevance",
        "scoring.alignment",
        "scoring.top_terms",
        "scoring.worst_frame",
        "check.",
    )

    system: Literal["prompted"] = "prompted"
    features: FeatureConfig = FeatureConfig()
    hmm: BaumWelchConfig = BaumWelchConfig()
    norm: ScoreNormConfig = ScoreNormConfig(method="s", level="state")
    enrolment: EnrollmentConfig = EnrollmentConfig()
    scoring: ScoringConfig = ScoringConfig()
    classifier: ClassifierConfig = ClassifierConfig()
    check: PromptCheckConfig = PromptCheckConfig()
