"""The `voxkin groups` commands, which manage the groups that `identify --group` searches."""

from dataclasses import dataclass
from typing import Annotated, Any

import typer

from voxkin.cli import options
from voxkin.cli.display import format_count, print_result
from voxkin.cli.speakers import open_speakers

GroupName = Annotated[str, typer.Argument(metavar="GROUP", help="The group's name.")]
SpeakerNames = Annotated[list[str], typer.Argument(metavar="NAME...", help="Enrolled speakers.")]

commands = typer.Typer(help="Put speakers into groups, for 'identify --group'.", no_args_is_help=True)


@dataclass(frozen=True)
class _GroupList:
    groups: list[Any]  # `Group` records


@dataclass(frozen=True)
class _MemberChange:
    group: str
    speakers: list[str]


@commands.command("add")
def add_members(
    group: GroupName,
    names: SpeakerNames,
    store: options.StoreLocation = None,
    as_json: options.AsJson = False,
) -> None:
    """Add speakers to a group, which is created if it is new. A speaker can be in several groups."""
    added_names = open_speakers(store).add_to_group(group, names)
    message = f"Added {format_count(len(added_names), 'speaker')} to {group}."
    print_result(_MemberChange(group, added_names), message, as_json)


@commands.command("remove")
def remove_members(
    group: GroupName,
    names: SpeakerNames,
    store: options.StoreLocation = None,
    as_json: options.AsJson = False,
) -> None:
    """Remove speakers from a group. They stay enrolled, and a group ends with its last member."""
    removed_names = open_speakers(store).remove_from_group(group, names)
    message = f"Removed {format_count(len(removed_names), 'speaker')} from {group}."
    print_result(_MemberChange(group, removed_names), message, as_json)


@commands.command("list")
def list_groups(store: options.StoreLocation = None, as_json: options.AsJson = False) -> None:
    """List the groups. Each line has a group's name and then its speakers, separated by tabs."""
    groups = open_speakers(store).list_groups()
    lines = ["\t".join([group.name, *group.speakers]) for group in groups]
    print_result(_GroupList(groups), "\n".join(lines) or "There are no groups.", as_json)
