"""The `voxkin keys` commands, which manage the service's API keys."""

import sys
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from voxkin.cli import options
from voxkin.cli.display import print_result

commands = typer.Typer(help="Create, list or revoke the service's API keys.", no_args_is_help=True)

KeyName = Annotated[str, typer.Argument(metavar="NAME", help="The key's name, which the audit trail shows.")]


@dataclass(frozen=True)
class _NewKey:
    name: str
    scopes: list[str]
    key: str


@dataclass(frozen=True)
class _KeyList:
    keys: list[Any]  # names or `ApiKeyInfo` records


@commands.command("create")
def create_key(
    name: KeyName,
    scope_options: Annotated[
        list[str] | None,
        typer.Option(
            "--scope",
            metavar="SCOPE",
            help="verify (the default), identify, enroll, metrics or admin. May be repeated.",
        ),
    ] = None,
    store: options.StoreLocation = None,
    as_json: options.AsJson = False,
) -> None:
    """Create an API key, and print it. It is valid at once, and can't be shown again."""
    from voxkin.service.api_keys import create_api_key
    from voxkin.store.database import Database

    scopes = sorted({scope.strip() for option in scope_options or ["verify"] for scope in option.split(",")})
    key = create_api_key(Database(store, create=not store), name, scopes)
    print(
        f"Created {name}, with the scopes: {', '.join(scopes)}. It is shown only this once.", file=sys.stderr
    )
    print_result(_NewKey(name, scopes, key), key, as_json)


@commands.command("list")
def list_keys(store: options.StoreLocation = None, as_json: options.AsJson = False) -> None:
    """List the stored API keys.

    Each line has the name, the scopes, the time of creation, and that of any revocation.
    """
    from voxkin.service.api_keys import list_api_keys
    from voxkin.store.database import Database

    keys = list_api_keys(Database(store, create=not store))
    lines = []
    for key in keys:
        status = f"revoked {key.revoked_at}" if key.revoked_at else "active"
        lines.append(f"{key.name}\t{','.join(key.scopes)}\t{key.created_at}\t{status}")
    print_result(_KeyList(keys), "\n".join(lines) or "The store has no API keys.", as_json)


@commands.command("revoke")
def revoke_key(name: KeyName, store: options.StoreLocation = None, as_json: options.AsJson = False) -> None:
    """Revoke an API key. Every worker refuses it from the next request on."""
    from voxkin.service.api_keys import revoke_api_key
    from voxkin.store.database import Database

    revoke_api_key(Database(store, create=False), name)
    print_result(_KeyList([name]), f"Revoked {name}.", as_json)
