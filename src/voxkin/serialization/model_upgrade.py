"""The upgrade of model files of format 1."""

import hashlib
from pathlib import Path
from typing import Any

from voxkin.arrays import StateDict
from voxkin.tensor_io import deserialize_arrays

UPGRADE_PATH = Path(__file__).parents[1] / "data" / "first-release-upgrade.safetensors"
RELEASED_FINGERPRINT = "a7e96d6b06d687b9f08c7aa6f5eb70b37e1e96bcee6ca50cbd4732c3d883a05f"
RELEASED_CALIBRATION_SHA256 = "068b6c73067cbe5230a0a154ffeb2f3cc38cb44da37f3f22c0f1ffe0ac493341"
CALIBRATION_KEY = "calibration/json"
CLASSIFIER_PREFIX = "speech_classifier/"


def upgrade_recipe(table: dict[str, Any]) -> dict[str, Any]:
    """Return a stored recipe with `em.sample_frames`. A model without that key was trained on all frames."""
    upgraded = {
        key: upgrade_recipe(value) if isinstance(value, dict) else value for key, value in table.items()
    }
    if isinstance(upgraded.get("em"), dict) and "iterations" in upgraded["em"]:
        upgraded["em"].setdefault("sample_frames", 0)
    return upgraded


def upgrade_state_dict(state_dict: StateDict, fingerprint: str) -> StateDict:
    """Upgrade the first release's built-in model, which stores keep for the speakers that it enrolled.

    Its calibration accepts far too many impostors who share the target's channel, and it has no speech
    classifier. Neither is part of the fingerprint, so replacing them keeps every voiceprint valid. What a
    user has replaced is kept.
    """
    if fingerprint != RELEASED_FINGERPRINT:
        return state_dict
    upgrade = deserialize_arrays(UPGRADE_PATH.read_bytes())
    calibration = state_dict.get(CALIBRATION_KEY)
    if (
        calibration is None
        or hashlib.sha256(calibration.tobytes()).hexdigest() != RELEASED_CALIBRATION_SHA256
    ):
        del upgrade[CALIBRATION_KEY]
    if any(key.startswith(CLASSIFIER_PREFIX) for key in state_dict):
        upgrade = {key: values for key, values in upgrade.items() if not key.startswith(CLASSIFIER_PREFIX)}
    return state_dict | upgrade
