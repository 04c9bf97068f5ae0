"""The `voxkin store` commands, which encrypt, back up, restore and check a store."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from voxkin.cli import options
from voxkin.cli.display import format_count, print_result, show_progress
from voxkin.store.encryption import NO_KEY_ID, generate_key

if TYPE_CHECKING:
    from voxkin.workflows.store_maintenance import EncryptionSummary, StoreSummary

commands = typer.Typer(help="Encrypt, back up, restore or check a store.", no_args_is_help=True)


@commands.command("generate-key")
def print_new_key() -> None:
    """Print a random key for VOXKIN_ENCRYPTION_KEY.

    Keep it apart from the store and its backups. Without it, they can't be decrypted.
    """
    print(generate_key())


@commands.command("encrypt")
def encrypt_store(store: options.StoreLocation = None, as_json: options.AsJson = False) -> None:
    """Encrypt an existing store with VOXKIN_ENCRYPTION_KEY.

    If it is interrupted, run it again. Earlier backups and exports remain unencrypted.
    """
    from voxkin.workflows import store_maintenance

    with show_progress() as progress:
        summary = store_maintenance.encrypt_store(store, progress)
    print_result(summary, _describe_encryption(summary), as_json)


@commands.command("rotate-key")
def rotate_key(store: options.StoreLocation = None, as_json: options.AsJson = False) -> None:
    """Encrypt a store with a new key.

    First set VOXKIN_ENCRYPTION_KEY=NEW_KEY,OLD_KEY for this command and for every process that uses the
    store. If it is interrupted, run it again. Earlier backups still need the old key.
    """
    from voxkin.workflows import store_maintenance

    with show_progress() as progress:
        summary = store_maintenance.rotate_key(store, progress)
    print_result(summary, _describe_encryption(summary), as_json)


@commands.command("backup")
def back_up_store(
    output_path: Annotated[
        Path, typer.Argument(metavar="FILE", help="The file to create. It must not exist.")
    ],
    store: options.StoreLocation = None,
    as_json: options.AsJson = False,
) -> None:
    """Write the whole store to a new SQLite file.

    The service can keep running. The backup is encrypted if the store is, or if VOXKIN_ENCRYPTION_KEY is set.
    """
    from voxkin.workflows import store_maintenance

    with show_progress() as progress:
        summary = store_maintenance.back_up_store(store, output_path, progress)
    print_result(summary, f"Wrote {output_path}: {_describe_store(summary)}.", as_json)


@commands.command("restore")
def restore_store(
    input_path: Annotated[Path, typer.Argument(metavar="FILE", help="A file from 'voxkin store backup'.")],
    store: options.StoreLocation = None,
    as_json: options.AsJson = False,
) -> None:
    """Restore a backup into a new or existing store.

    The backup's speakers get their voiceprints of that time. Speakers who were deleted since stay deleted,
    revoked keys stay revoked, and speakers who were added since are kept.
    """
    from voxkin.workflows import store_maintenance

    with show_progress() as progress:
        summary = store_maintenance.restore_store(store, input_path, progress)
    message = (
        f"Restored {format_count(summary.restored, 'speaker')}. Skipped {summary.deleted:,} deleted since "
        f"the backup, and kept {summary.kept:,} added since."
    )
    if summary.erased:
        message += f" Erased {summary.erased:,} that the backup records as deleted."
    print_result(summary, message, as_json)


@commands.command("check")
def check_store(store: options.StoreLocation = None, as_json: options.AsJson = False) -> None:
    """Validate every voiceprint, model and ciphertext of a store or a backup.

    It lists any problems, and then exits with code 2.
    """
    from voxkin.workflows import store_maintenance

    with show_progress() as progress:
        summary = store_maintenance.check_store(store, progress)
    print_result(summary, f"No problems: {_describe_store(summary)}.", as_json)


def _describe_encryption(summary: "EncryptionSummary") -> str:
    row_count = format_count(summary.converted_rows, "row")
    return f"Encrypted {row_count}. The store needs only the key {summary.key_id}."


def _describe_store(summary: "StoreSummary") -> str:
    states = [
        "unencrypted" if key_id == NO_KEY_ID else f"encrypted with the key {key_id}"
        for key_id in summary.key_ids
    ]
    prefix = "partly " if len(states) > 1 else ""
    return ", ".join([format_count(summary.speakers, "speaker"), *(prefix + state for state in states)])
