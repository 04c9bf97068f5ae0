"""What FastAPI injects into the routes: the worker's shared state, and the authorized caller."""

import asyncio
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Annotated, TypeVar

from fastapi import Depends, Request
from fastapi.requests import HTTPConnection
from fastapi.routing import APIRoute
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from voxkin.errors import InputError, StoreError, format_name_list
from voxkin.service.api_keys import Scope, find_environment_key, find_stored_key
from voxkin.service.challenge_response import ChallengeVerifier
from voxkin.service.error_responses import HttpError
from voxkin.service.metrics import ServiceMetrics
from voxkin.service.uploads import UploadLimiter
from voxkin.store.audit import Caller
from voxkin.workflows.verifier import Verifier

MAX_DATABASE_QUEUE_SECONDS = 5

Result = TypeVar("Result")


@dataclass(frozen=True)
class ServiceContext:
    """The state that the requests of one worker process share."""

    challenge_verifier: ChallengeVerifier
    key_digests: Mapping[Scope, str]  # of the keys in the environment
    text_independent: bool
    inference_executor: Executor
    database_executor: Executor  # separate, so that short queries don't queue behind audio processing
    upload_limiter: UploadLimiter = field(default_factory=UploadLimiter)
    metrics: ServiceMetrics = field(default_factory=ServiceMetrics)

    @property
    def verifier(self) -> Verifier:
        return self.challenge_verifier.verifier

    async def run_inference_task(self, task: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self.inference_executor, task)

    async def run_database_task(self, task: Callable[[], Result]) -> Result:
        """Raises `StoreError` after a long time in the queue, so that a stalled store builds no backlog."""
        deadline = time.monotonic() + MAX_DATABASE_QUEUE_SECONDS

        def run_before_deadline() -> Result:
            if time.monotonic() > deadline:
                raise StoreError(f"a query was queued for more than {MAX_DATABASE_QUEUE_SECONDS} s.")
            return task()

        return await asyncio.get_running_loop().run_in_executor(self.database_executor, run_before_deadline)


async def get_context(request: Request) -> ServiceContext:
    context: ServiceContext = request.app.state.context
    return context


Context = Annotated[ServiceContext, Depends(get_context)]
BearerToken = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


async def authorize_key(context: ServiceContext, key: str | None, scope: Scope) -> Caller:
    """Return the caller if `key` has `scope`. Raises `HttpError` (401 or 403), or `StoreError`."""
    key_info = find_environment_key(key, context.key_digests) if key else None
    if key and key_info is None:
        database = context.verifier.speakers.store.database
        key_info = await context.run_database_task(
            lambda: find_stored_key(database, key, context.key_digests)
        )
    if key_info is None:
        message = "the API key is missing or invalid. Send 'Authorization: Bearer KEY'."
        raise HttpError(401, "unauthorized", message, {"WWW-Authenticate": "Bearer"})
    if not key_info.has_scope(scope):
        raise HttpError(403, "forbidden", f"this route needs an API key with the scope '{scope}'.")
    return Caller("admin" if key_info.has_scope("admin") else scope, key_info.name)


async def reject_unknown_query_fields(connection: HTTPConnection) -> None:
    """A misspelled field must not look as if it had an effect."""
    route = connection.scope.get("route")
    if not isinstance(route, APIRoute) or not route.path.startswith("/v1/"):
        return
    if "requestBody" in (route.openapi_extra or {}):  # an upload validates its own fields
        return
    known_fields = [parameter.alias for parameter in route.dependant.query_params]
    unknown_fields = [repr(name[:40]) for name in connection.query_params if name not in known_fields]
    if unknown_fields:
        raise InputError(
            f"unknown query field {format_name_list(unknown_fields)}. "
            f"This route accepts {', '.join(known_fields) or 'none'}."
        )


class _ScopeRequirement(HTTPBearer):
    """One dependency without nested ones, because FastAPI resolves each again for every request."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scheme_name=HTTPBearer.__name__, auto_error=False)
        self._scope = scope

    async def __call__(self, request: Request) -> Caller:  # type: ignore[override]
        token = await super().__call__(request)
        return await authorize_key(
            await get_context(request), token.credentials if token else None, self._scope
        )


VerifyCaller = Annotated[Caller, Depends(_ScopeRequirement("verify"))]
IdentifyCaller = Annotated[Caller, Depends(_ScopeRequirement("identify"))]
EnrollCaller = Annotated[Caller, Depends(_ScopeRequirement("enroll"))]
MetricsCaller = Annotated[Caller, Depends(_ScopeRequirement("metrics"))]
AdminCaller = Annotated[Caller, Depends(_ScopeRequirement("admin"))]
