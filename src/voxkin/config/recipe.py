"""Loading a recipe from a built-in name or a TOML file, with `key=value` overrides."""

import difflib
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializeAsAny, ValidationError, model_validator

from voxkin.config.registry import SYSTEM_REGISTRY
from voxkin.config_base import merge_tables
from voxkin.errors import InputError, raise_problems
from voxkin.files import PathLike, read_text
from voxkin.systems.system import Recipe, SystemConfig

__all__ = [
    "BUILTIN_RECIPES",
    "FusionRecipe",
    "Recipe",
    "apply_overrides",
    "iterate_config_keys",
    "load_recipe",
    "parse_recipe",
]

BUILTIN_RECIPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
DEFAULT_RECIPE = "gmm-ubm"
PRETRAINED_EMBEDDER_KEYS = ("embedder", "family")  # a fusion forwards these to its ONNX subsystems


class FusionRecipe(Recipe):
    """Several subsystems, whose scores the calibration fuses."""

    system: Literal["fusion"] = "fusion"
    parts: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], SerializeAsAny[SystemConfig]] = Field(
        min_length=1, max_length=16
    )
    reuse_shipped: bool = False
    fuse_prompted: bool = True

    @model_validator(mode="after")
    def _validate_fused_subsystems(self) -> Self:
        if not self.get_fused_configs():
            raise ValueError("fuse_prompted=false leaves no part to score the speaker. Add another part")
        return self

    def get_fused_configs(self) -> dict[str, SystemConfig]:
        configs = self.get_subsystem_configs().items()
        return {name: config for name, config in configs if self.fuse_prompted or config.system != "prompted"}

    def get_subsystem_configs(self) -> dict[str, SystemConfig]:
        return dict(sorted(self.parts.items()))


def load_recipe(source: PathLike = DEFAULT_RECIPE, overrides: Iterable[str] = ()) -> Recipe:
    """Load and validate a recipe.

    Args:
        source: The name of a built-in recipe, or a TOML file. A file lists only the keys that differ from
            the built-in recipe that it names as `base`, by default gmm-ubm.
        overrides: `section.key=value` strings, which are applied last.
    """
    if str(source) in BUILTIN_RECIPES:
        table = _read_recipe_table(BUILTIN_RECIPES[str(source)], default_base=None)
    elif Path(source).is_file():
        table = _read_recipe_table(Path(source), DEFAULT_RECIPE)
    else:
        raise InputError(
            f"{source}: no such recipe or file. Use one of {', '.join(BUILTIN_RECIPES)}, or a TOML file."
        )
    return parse_recipe(apply_overrides(table, overrides), f"recipe {source}")


def apply_overrides(table: Mapping[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """Apply each `section.key=value`. Values stay strings until `parse_recipe` converts them."""
    result = dict(table)
    for override in overrides:
        dotted_key, separator, text = override.partition("=")
        if not separator:
            raise InputError(f"{override!r} is not a setting. Write key=value, such as terms=256.")
        nested_value: Any = text.strip().strip("'\"")
        for key in reversed(dotted_key.strip().split(".")):
            nested_value = {key: nested_value}
        result = merge_tables(result, nested_value)
    return result


def parse_recipe(table: Mapping[str, Any], origin: str) -> Recipe:
    """Validate a nested table. The error names `origin` and every invalid key."""
    system = str(table.get("system"))
    recipe_class: type[Recipe]
    if system == "fusion":
        recipe_class = FusionRecipe
        table = _parse_subsystems(table, origin)
    elif system in SYSTEM_REGISTRY:
        recipe_class = SYSTEM_REGISTRY[system].config_class
    else:
        raise InputError(f"{origin}: system: it must be one of {', '.join(SYSTEM_REGISTRY)} or fusion.")
    try:
        return recipe_class.model_validate(table)
    except ValidationError as error:
        raise_problems(_format_validation_errors(error, recipe_class, origin))
        raise


def iterate_config_keys(table: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of every value in a nested table."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from iterate_config_keys(value, f"{prefix}{key}.")
        else:
            yield prefix + key


def _read_recipe_table(path: Path, default_base: str | None) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}. Correct that line.") from None
    if not table:
        raise InputError(f"{path}: it has no settings. Add some, or name a built-in recipe.")
    return _resolve_base(table, default_base, path)


def _resolve_base(table: dict[str, Any], default_base: str | None, path: Path) -> dict[str, Any]:
    """Merge `table`, and each subsystem in it, over its `base`. A table with a `system` needs no base."""
    subsystems = table.get("parts")
    if isinstance(subsystems, dict):
        subsystem_base = None if "base" in table else DEFAULT_RECIPE
        for name, subsystem in subsystems.items():
            if isinstance(subsystem, dict):
                subsystems[name] = _resolve_base(subsystem, subsystem_base, path)
        table.setdefault("system", "fusion")

    base = table.pop("base", None if "system" in table else default_base)
    if base is None:
        return table
    if str(base) not in BUILTIN_RECIPES:
        raise InputError(
            f"{path}: no recipe is called {base!r}. Use one of {', '.join(BUILTIN_RECIPES)} as base."
        )
    return merge_tables(_read_recipe_table(BUILTIN_RECIPES[base], default_base=None), table)


def _parse_subsystems(table: Mapping[str, Any], origin: str) -> Mapping[str, Any]:
    """Return a fusion's table with each subsystem parsed, and those that are set to false removed."""
    subsystems = table.get("parts")
    if not isinstance(subsystems, dict):
        return table
    embedder_values = {key: table[key] for key in PRETRAINED_EMBEDDER_KEYS if key in table}
    fusion_table = dict(table)
    parsed_subsystems = {}
    for name, subsystem in subsystems.items():
        if isinstance(subsystem, dict):
            if "system" not in subsystem:  # only an override of an unknown part has none
                known_names = [key for key, value in subsystems.items() if _is_subsystem_table(value)]
                raise InputError(
                    f"{origin}: no part is called {name!r}. Use one of {', '.join(known_names)}, "
                    f"or add it with parts.{name}.system."
                )
            subsystem_table = subsystem
            if subsystem.get("extractor") == "onnx":
                subsystem_table = subsystem | embedder_values
                for key in embedder_values:
                    fusion_table.pop(key, None)
            parsed_subsystems[name] = parse_recipe(subsystem_table, f"{origin}, part {name}")
        elif subsystem not in (False, "false"):
            parsed_subsystems[name] = subsystem  # validated with the rest of the table
    return fusion_table | {"parts": parsed_subsystems}


def _is_subsystem_table(value: object) -> bool:
    return isinstance(value, dict) and "system" in value


def _format_validation_errors(error: ValidationError, recipe_class: type[Recipe], origin: str) -> list[str]:
    messages = []
    for details in error.errors():
        key = ".".join(map(str, details["loc"]))
        cause = details["msg"].removeprefix("Value error, ")
        if details["type"] == "extra_forbidden":
            cause = f"no such setting. {_format_key_suggestion(key, recipe_class)}"
        messages.append(f"{origin}: {key}: {cause}")
    return messages


def _format_key_suggestion(unknown_key: str, recipe_class: type[Recipe]) -> str:
    valid_keys = list(iterate_config_keys(recipe_class.model_construct().model_dump()))
    matches = [key for key in valid_keys if key.endswith(f".{unknown_key}")]
    if not matches:
        matches = difflib.get_close_matches(unknown_key, valid_keys, 1)
    return f"Did you mean {' or '.join(matches)}?" if matches else "See docs/recipes.md."
