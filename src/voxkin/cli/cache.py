"""The `voxkin cache` commands."""

from dataclasses import dataclass

import typer

from voxkin.cli import options
from voxkin.cli.display import print_result

commands = typer.Typer(help="Erase the training cache.", no_args_is_help=True)


@dataclass(frozen=True)
class _ClearedCache:
    directory: str
    deleted_bytes: int


@commands.command("clear")
def clear_cache(as_json: options.AsJson = False) -> None:
    """Delete this machine's cached voice features and checkpoints.

    An interrupted training run can't resume afterward. On a cluster, run this on each worker too.
    """
    from voxkin.cache.disk_cache import clear_local_cache

    directory, deleted_bytes = clear_local_cache()
    message = f"Deleted {deleted_bytes / 1e6:,.1f} MB from {directory}"
    print_result(_ClearedCache(str(directory), deleted_bytes), message, as_json)
