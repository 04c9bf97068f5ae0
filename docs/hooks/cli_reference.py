"""MkDocs hook: appends the help text of every command to cli.md."""

from collections.abc import Iterator
from typing import Any

import typer

from voxkin.cli.main import build_app

PLACEHOLDER = "<!-- generated: commands -->"
HELP_WIDTH = 88


def on_page_markdown(markdown: str, **_: Any) -> str:
    if PLACEHOLDER not in markdown:
        return markdown
    root = typer.main.get_command(build_app())
    context = typer.Context(root, info_name="voxkin", terminal_width=HELP_WIDTH)
    return markdown.replace(PLACEHOLDER, "\n".join(render_command(context)))


def render_command(context: typer.Context) -> Iterator[str]:
    """Yield a Markdown section for the command of `context`, then one for each subcommand."""
    yield f"## `{context.command_path}`\n\n```text\n{context.get_help()}\n```\n"
    for name, subcommand in getattr(context.command, "commands", {}).items():
        yield from render_command(typer.Context(subcommand, parent=context, info_name=name))
