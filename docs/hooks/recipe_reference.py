"""MkDocs hook: completes recipes.md from the code.

recipes.md holds the only description of each recipe key. This hook adds each key's type, range and default
from the pydantic models, and the source of each built-in recipe.
"""

import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from voxkin.config.recipe import BUILTIN_RECIPES, FusionRecipe
from voxkin.config.registry import SYSTEM_REGISTRY

PLACEHOLDER = "<!-- generated: recipe files -->"
SOURCE_HEADER = "| Key | Description |\n|---|---|\n"
GENERATED_HEADER = "| Key | Type and range | Default | Description |\n|---|---|---|---|\n"
KEY_ROW = re.compile(r"^\| `(?P<key>[\w.]+)`(?P<marker> †)? \| (?P<description>.+) \|$", re.MULTILINE)
KEY_TABLE = re.compile(re.escape(SOURCE_HEADER) + r"((?:\|.*\n)+)")
TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string"}
CONSTRAINT_LABELS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


class RecipeKey(NamedTuple):
    system: str
    field: FieldInfo
    default: Any


def on_page_markdown(markdown: str, **_: Any) -> str:
    if PLACEHOLDER not in markdown:
        return markdown
    keys = collect_recipe_keys()

    def render_row(row: re.Match[str]) -> str:
        definitions = keys[row["key"]]
        key_cell = f"`{row['key']}`{row['marker'] or ''}"
        cells = [key_cell, format_types(definitions), format_defaults(definitions), row["description"]]
        return f"| {' | '.join(cells)} |"

    markdown = KEY_TABLE.sub(lambda table: GENERATED_HEADER + KEY_ROW.sub(render_row, table[1]), markdown)
    return markdown.replace(PLACEHOLDER, render_recipe_files())


def find_described_keys(markdown: str) -> list[str]:
    """Return the key of every row in the key tables of recipes.md."""
    return [row["key"] for table in KEY_TABLE.findall(markdown) for row in KEY_ROW.finditer(table)]


def collect_recipe_keys() -> dict[str, list[RecipeKey]]:
    """Map each dotted key to its definition in every system that has it."""
    config_classes = {name: spec.config_class for name, spec in SYSTEM_REGISTRY.items()}
    config_classes["fusion"] = FusionRecipe
    keys = defaultdict(list)
    for system, config_class in config_classes.items():
        for key, field, default in iterate_fields(config_class.model_construct()):
            keys[key].append(RecipeKey(system, field, default))
    return dict(keys)


def iterate_fields(config: BaseModel, prefix: str = "") -> Iterator[tuple[str, FieldInfo, Any]]:
    """Yield (dotted key, field, value) for each leaf of `config`. A required field has the value None."""
    for name, field in type(config).model_fields.items():
        value = getattr(config, name, None)
        if isinstance(value, BaseModel):
            yield from iterate_fields(value, f"{prefix}{name}.")
        else:
            yield prefix + name, field, value


def format_types(definitions: list[RecipeKey]) -> str:
    return " or ".join(dict.fromkeys(format_type_and_range(key.field) for key in definitions))


def format_type_and_range(field: FieldInfo) -> str:
    terms = [format_annotation(field.annotation)]
    for constraint in field.metadata:
        for attribute, label in CONSTRAINT_LABELS.items():
            bound = getattr(constraint, attribute, None)
            if bound is not None:
                terms.append(f"{label}&nbsp;{bound:,.10g}")
    return ", ".join(terms)


def format_annotation(annotation: Any) -> str:
    if annotation in TYPE_NAMES:
        return TYPE_NAMES[annotation]
    arguments = get_args(annotation)
    if get_origin(annotation) is Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if get_origin(annotation) is dict or not arguments:
        return "table"
    return " or ".join(format_annotation(member) for member in arguments if member is not type(None))


def format_defaults(definitions: list[RecipeKey]) -> str:
    """Return the default value, with the names of the systems if it differs between them."""
    systems_by_default = defaultdict(list)
    for key in definitions:
        systems_by_default[format_value(key.default)].append(key.system)
    if len(systems_by_default) == 1:
        return next(iter(systems_by_default))
    return "; ".join(f"{value} ({', '.join(systems)})" for value, systems in systems_by_default.items())


def format_value(value: Any) -> str:
    if value is None:
        return "not set"
    if isinstance(value, float):
        return f"`{value:g}`"
    return f"`{json.dumps(value)}`"


def render_recipe_files() -> str:
    """Return a collapsed block with the TOML source of each built-in recipe."""
    blocks = []
    for name, path in BUILTIN_RECIPES.items():
        source = textwrap.indent(f"```toml\n{path.read_text()}```", "    ")
        blocks.append(f'??? example "{name}.toml"\n\n{source}\n')
    return "\n".join(blocks)
