"""Named and scoped API keys (bearer tokens). Only their SHA-256 digests are stored."""

import hashlib
import logging
import os
import re
import secrets
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import sqlalchemy as sa

from voxkin.errors import InputError
from voxkin.store.database import Database
from voxkin.store.schema import api_keys
from voxkin.workflows.speakers import format_timestamp

Scope: TypeAlias = Literal["verify", "identify", "enroll", "metrics", "admin"]

SCOPES: tuple[Scope, ...] = get_args(Scope)
KEY_ENVIRONMENT_VARIABLES: dict[Scope, str] = {"admin": "VOXKIN_API_KEY", "verify": "VOXKIN_VERIFY_KEY"}
DEFAULT_KEY_NAMES: dict[Scope, str] = {"admin": "default-admin", "verify": "default-verify"}
KEY_NAME_PATTERN = re.compile(r"\w[\w.@-]{0,63}")
MIN_RECOMMENDED_KEY_LENGTH = 16

_IS_ACTIVE = api_keys.c.revoked_at.is_(None)
_SELECT_ACTIVE_KEY = api_keys.select().where(api_keys.c.digest == sa.bindparam("key_digest"), _IS_ACTIVE)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ApiKeyInfo:
    """A key's record. The times are in ISO 8601 format, and a key from the environment has none."""

    name: str
    scopes: list[str]
    created_at: str | None = None
    revoked_at: str | None = None

    def has_scope(self, scope: Scope) -> bool:
        """`admin` includes every scope, and every scope includes `metrics`."""
        return scope == "metrics" or scope in self.scopes or "admin" in self.scopes


class StartupKeys(NamedTuple):
    environment_digests: dict[Scope, str]
    generated_keys: dict[Scope, str]  # in plain text, which can't be recovered later


def compute_key_digest(key: str) -> str:
    key_bytes = key.strip().encode(errors="replace")
    return hashlib.sha256(key_bytes).hexdigest()


def find_environment_key(key: str, environment_digests: Mapping[Scope, str]) -> ApiKeyInfo | None:
    key_digest = compute_key_digest(key)
    for scope, digest in environment_digests.items():
        if secrets.compare_digest(digest, key_digest):
            return ApiKeyInfo(KEY_ENVIRONMENT_VARIABLES[scope], [scope])
    return None


def find_stored_key(
    database: Database, key: str, environment_digests: Mapping[Scope, str]
) -> ApiKeyInfo | None:
    """Return the record of `key`, unless it is unknown, revoked or a default key that a variable overrides.

    Nothing is cached, so that a revocation applies to the next request on every worker.
    """
    with database.begin_transaction() as connection:
        row = connection.execute(_SELECT_ACTIVE_KEY, {"key_digest": compute_key_digest(key)}).first()
    overridden_names = [DEFAULT_KEY_NAMES[scope] for scope in _list_overridden_scopes(environment_digests)]
    if row is None or row.name in overridden_names:
        return None
    return _build_key_info(row)


def create_api_key(database: Database, name: str, scopes: Iterable[str]) -> str:
    """Store a new key's digest, and return the key."""
    if not KEY_NAME_PATTERN.fullmatch(name):
        raise InputError(f"the key name {name!r} is invalid. Use 1 to 64 letters, digits and . _ @ -")
    if name in (*DEFAULT_KEY_NAMES.values(), *KEY_ENVIRONMENT_VARIABLES.values()):
        raise InputError(f"the key name {name!r} is reserved. Choose another name.")
    scope_set = set(scopes)
    if not scope_set or not scope_set <= set(SCOPES):
        raise InputError(f"the scopes are {sorted(scope_set)}. Choose one or more of {', '.join(SCOPES)}.")
    with database.begin_transaction(write=True) as connection:
        if connection.execute(api_keys.select().where(api_keys.c.name == name, _IS_ACTIVE)).first():
            raise InputError(f"a key named {name!r} exists. Revoke it first, or choose another name.")
        return _insert_key(connection, name, scope_set)


def list_api_keys(database: Database) -> list[ApiKeyInfo]:
    """Return the stored keys, including revoked ones, oldest first."""
    query = api_keys.select().order_by(api_keys.c.created_at, api_keys.c.name)
    with database.begin_transaction() as connection:
        return [_build_key_info(row) for row in connection.execute(query)]


def revoke_api_key(database: Database, name: str) -> None:
    with database.begin_transaction(write=True) as connection:
        if not KEY_NAME_PATTERN.fullmatch(name) or not _revoke_keys(connection, [name]):
            raise InputError(f"no active key is named {name!r}. 'voxkin keys list' shows the keys.")


def load_api_keys(database: Database, *, regenerate: bool = False) -> StartupKeys:
    """Read the keys in the environment, and generate the default keys if the store has no active key.

    `regenerate` revokes the default keys and generates new ones. A default key that a variable overrides is
    never generated.
    """
    environment_digests = _read_environment_digests()
    generated_keys = {}
    with database.begin_transaction(write=True) as connection:
        if regenerate:
            _revoke_keys(connection, DEFAULT_KEY_NAMES.values())
        if regenerate or not connection.execute(api_keys.select().where(_IS_ACTIVE).limit(1)).first():
            for scope, name in DEFAULT_KEY_NAMES.items():
                if scope not in _list_overridden_scopes(environment_digests):
                    generated_keys[scope] = _insert_key(connection, name, [scope])
    return StartupKeys(environment_digests, generated_keys)


def _list_overridden_scopes(environment_digests: Mapping[Scope, str]) -> list[Scope]:
    """`VOXKIN_API_KEY` overrides both default keys, and `VOXKIN_VERIFY_KEY` only its own."""
    return list(DEFAULT_KEY_NAMES if "admin" in environment_digests else environment_digests)


def _insert_key(connection: sa.Connection, name: str, scopes: Iterable[str]) -> str:
    key = secrets.token_urlsafe(32)
    row = {"digest": compute_key_digest(key), "name": name, "scopes": " ".join(sorted(scopes))}
    connection.execute(api_keys.insert().values(**row, created_at=time.time()))
    return key


def _revoke_keys(connection: sa.Connection, names: Iterable[str]) -> int:
    """Return the number of revoked keys. Their rows stay, so that a restore can't activate them again."""
    statement = api_keys.update().where(api_keys.c.name.in_(names), _IS_ACTIVE).values(revoked_at=time.time())
    return connection.execute(statement).rowcount


def _build_key_info(row: Any) -> ApiKeyInfo:
    revoked_at = None if row.revoked_at is None else format_timestamp(row.revoked_at)
    return ApiKeyInfo(row.name, row.scopes.split(), format_timestamp(row.created_at), revoked_at)


def _read_environment_digests() -> dict[Scope, str]:
    keys = {}
    for scope, variable in KEY_ENVIRONMENT_VARIABLES.items():
        key = os.environ.get(variable, "").strip()
        if key:
            keys[scope] = key
    if len(set(keys.values())) < len(keys):
        raise InputError("VOXKIN_API_KEY and VOXKIN_VERIFY_KEY have the same value. Use two different keys.")
    for scope, key in keys.items():
        if len(key) < MIN_RECOMMENDED_KEY_LENGTH:
            logger.warning(
                "%s is short enough to guess. Use at least %d characters.",
                KEY_ENVIRONMENT_VARIABLES[scope],
                MIN_RECOMMENDED_KEY_LENGTH,
            )
    return {scope: compute_key_digest(key) for scope, key in keys.items()}
