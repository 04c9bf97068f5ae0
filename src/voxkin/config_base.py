"""The base class of every configuration section."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator


class BaseConfig(BaseModel):
    """Immutable and validated: a misspelled key or a NaN is an error."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _fill_section_defaults(cls, values: Any) -> Any:
        """Complete a partial section from this class's default for it, not from the section's own class."""
        if not isinstance(values, dict):
            return values
        defaults = {
            name: field.default.model_dump()
            for name, field in cls.model_fields.items()
            if name in values and isinstance(field.default, BaseConfig)
        }
        return merge_tables(defaults, values)


def merge_tables(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested tables recursively. Values in `overrides` replace those in `base`."""
    merged_table = dict(base)
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged_table[key] = merge_tables(base[key], value)
        else:
            merged_table[key] = value
    return merged_table
