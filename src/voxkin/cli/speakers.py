"""The `voxkin speakers` commands, which manage the speakers of a store."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import voxkin
from voxkin.cli import options
from voxkin.cli.display import format_count, print_result, show_progress
from voxkin.serialization.installed_models import read_default_fingerprint

commands = typer.Typer(help="List, show, delete, export, import or purge speakers.", no_args_is_help=True)


@dataclass(frozen=True)
class _SpeakerList:
    speakers: list[Any]  # names or `SpeakerInfo` records


def open_speakers(store: str | None) -> "voxkin.Speakers":
    """Create only the default store, so that a mistyped --store is an error."""
    return voxkin.Speakers(store, create=not store)


@commands.command("list")
def list_speakers(store: options.StoreLocation = None, as_json: options.AsJson = False) -> None:
    """List the enrolled speakers.

    Each line has the name, the seconds of enrolled speech, and the time of the last enrollment or accept.
    A speaker whose voiceprint is from another model than the default is marked 'enroll again'.
    """
    speakers = open_speakers(store).all()
    fingerprint = read_default_fingerprint()
    outdated_names = {speaker.name for speaker in speakers if fingerprint not in (None, speaker.model)}
    lines = []
    for speaker in speakers:
        marker = "\tenroll again to use the default model" if speaker.name in outdated_names else ""
        lines.append(f"{speaker.name}\t{speaker.speech_seconds:.1f} s\t{speaker.last_used_at}{marker}")
    print_result(_SpeakerList(speakers), "\n".join(lines) or "Nobody is enrolled.", as_json)


@commands.command("show")
def show_speaker(
    name: options.SpeakerName, store: options.StoreLocation = None, as_json: options.AsJson = False
) -> None:
    """Show a speaker's record.

    It has the duration of the enrolled speech, the note of consent, the times of the first enrollment and the
    last use, and the fingerprint of the voiceprint's model.
    """
    speaker = open_speakers(store).show(name)
    lines = [f"{field}: {value}" for field, value in asdict(speaker).items()]
    print_result(speaker, "\n".join(lines), as_json)


@commands.command("delete")
def delete_speaker(
    name: options.SpeakerName, store: options.StoreLocation = None, as_json: options.AsJson = False
) -> None:
    """Delete a speaker and the voiceprint."""
    open_speakers(store).delete(name)
    print_result(_SpeakerList([name]), f"Deleted {name}.", as_json)


@commands.command("purge")
def purge_speakers(
    retention_days: Annotated[float, typer.Option("--days", help="The retention period, in days.")],
    store: options.StoreLocation = None,
    as_json: options.AsJson = False,
) -> None:
    """Delete inactive speakers.

    Deletes every speaker with no enrollment or accept within the retention period, and the audit log entries
    that are older than that period.
    """
    deleted_names = voxkin.Speakers(store, create=False).purge(retention_days)
    print_result(
        _SpeakerList(deleted_names), f"Deleted {format_count(len(deleted_names), 'speaker')}.", as_json
    )


@commands.command("export")
def export_speakers(
    output_path: Annotated[
        Path, typer.Argument(metavar="FILE", help="The file to create. It must not exist.")
    ],
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="The speakers to export. By default, all.")
    ] = None,
    store: options.StoreLocation = None,
    as_json: options.AsJson = False,
) -> None:
    """Write speakers and their models to a new file.

    The file is an SQLite store, for a backup or for 'voxkin speakers import'. It contains biometric data.
    """
    with show_progress() as progress:
        speakers = voxkin.Speakers(store, create=False)
        exported_names = speakers.export(output_path, names or None, progress=progress)
    message = f"Wrote {format_count(len(exported_names), 'speaker')} to {output_path}"
    print_result(_SpeakerList(exported_names), message, as_json)


@commands.command("import")
def import_speakers(
    input_path: Annotated[Path, typer.Argument(metavar="FILE", help="A file from 'voxkin speakers export'.")],
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite speakers of the same name.")] = False,
    store: options.StoreLocation = None,
    as_json: options.AsJson = False,
) -> None:
    """Add the speakers of an exported file.

    Nothing is imported if a voiceprint is damaged, or if a name already has another voiceprint and --replace
    is not given.
    """
    with show_progress() as progress:
        imported_names = voxkin.Speakers(store).import_from(input_path, replace=replace, progress=progress)
    message = f"Imported {format_count(len(imported_names), 'speaker')} not already in the store."
    print_result(_SpeakerList(imported_names), message, as_json)
