"""The ASGI application of one worker process: the API, its documentation and the web page."""

import logging
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from voxkin.errors import InputError, StoreError
from voxkin.service import conversation_routes, group_routes, readiness
from voxkin.service.api_keys import Scope
from voxkin.service.challenge_response import ChallengeVerifier
from voxkin.service.connection_balancing import ConnectionBalancingMiddleware
from voxkin.service.dependencies import ServiceContext, reject_unknown_query_fields
from voxkin.service.error_responses import HttpError, handle_error
from voxkin.service.metrics import MetricsMiddleware
from voxkin.service.routes import router
from voxkin.service.stream_routes import StreamLimiter
from voxkin.service.stream_routes import router as stream_router
from voxkin.service.uploads import limit_shorten_decoder

PAGE_DIRECTORY = Path(__file__).with_name("page")
CONTENT_SECURITY_POLICY = (
    "default-src 'self'; media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
DATABASE_THREAD_COUNT = 2
# A request can wait twice: in the queue behind a request that times out, and for its own connection.
STORE_TIMEOUT_SECONDS = 4

logger = logging.getLogger(__name__)


def create_app(
    challenge_verifier: ChallengeVerifier,
    key_digests: Mapping[Scope, str],
    *,
    text_independent: bool,
    inference_threads: int,
) -> FastAPI:
    """Build the application. With `text_independent`, verification requires no challenge.

    `key_digests` has the keys from the environment. Those in the store are valid too.
    """
    challenge_verifier.verifier.speakers.store.database.set_server_timeout(STORE_TIMEOUT_SECONDS)
    context = ServiceContext(
        challenge_verifier=challenge_verifier,
        key_digests=key_digests,
        text_independent=text_independent,
        inference_executor=ThreadPoolExecutor(inference_threads),
        database_executor=ThreadPoolExecutor(DATABASE_THREAD_COUNT),
    )

    @asynccontextmanager
    async def run_lifespan(_app: FastAPI) -> AsyncIterator[None]:
        with context.inference_executor, context.database_executor:
            yield
        context.verifier.speakers.store.database.close()

    limit_shorten_decoder()
    app = FastAPIOffline(
        title="Voxkin",
        summary="Speaker verification.",
        version=version("voxkin"),
        redoc_url=None,
        lifespan=run_lifespan,
        dependencies=[Depends(reject_unknown_query_fields)],
        redirect_slashes=False,
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
        # Request paths contain speaker names.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.context = context
    app.state.stream_limiter = StreamLimiter()
    app.state.readiness_probe = readiness.ReadinessProbe(context.verifier)
    app.include_router(router)
    app.include_router(readiness.router)
    app.include_router(conversation_routes.router)
    app.include_router(group_routes.router)
    app.include_router(stream_router)
    if not text_independent:
        _mark_challenge_as_required(app)
    app.mount("/page", StaticFiles(directory=PAGE_DIRECTORY), name="page")
    app.add_api_route("/", _get_index_page, name="page", include_in_schema=False)
    app.add_middleware(
        ConnectionBalancingMiddleware,
        upload_limiter=context.upload_limiter,
        inference_threads=inference_threads,
    )
    app.add_middleware(MetricsMiddleware, metrics=context.metrics)
    for error_type in (HttpError, InputError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(error_type, handle_error)
    app.add_exception_handler(StoreError, _handle_store_error)
    return app


def _mark_challenge_as_required(app: FastAPI) -> None:
    """Make /docs ask for the challenge. The schema is still generated only on first use."""
    generate_schema = app.openapi

    def get_schema() -> dict[str, Any]:
        schema = generate_schema()
        for parameter in schema["paths"]["/v1/speakers/{name}/verify"]["post"]["parameters"]:
            if parameter["name"] == "challenge":
                parameter["required"] = True
        return schema

    app.openapi = get_schema  # type: ignore[method-assign]


async def _get_index_page() -> FileResponse:
    headers = {"Content-Security-Policy": CONTENT_SECURITY_POLICY}
    return FileResponse(PAGE_DIRECTORY / "index.html", headers=headers)


async def _handle_store_error(request: Request, error: Exception) -> JSONResponse:
    """Log the cause, because the response omits it."""
    logger.warning("%s", error)
    return await handle_error(request, error)
