"""The command that starts the HTTP service."""

from importlib.util import find_spec
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

import voxkin
from voxkin.cli import options

KEY_LABELS = {"admin": "API key", "verify": "Verify-only key"}
SERVER_MODULES = ("fastapi_offline", "prometheus_client", "python_multipart", "uvicorn")

commands = typer.Typer()


class _EnvironmentCommand(TyperCommand):
    """Gives each option a variable, such as VOXKIN_FALSE_ACCEPTS for --false-accepts."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for parameter in self.params:
            parameter.envvar = "VOXKIN_" + parameter.opts[0].removeprefix("--").replace("-", "_").upper()


def _print_generated_keys(generated_keys: dict[Any, str]) -> None:
    for scope, key in generated_keys.items():
        print(f"{KEY_LABELS[scope]}, shown only this once: {key}", flush=True)


def _print_address(base_url: str) -> None:
    print(f"Serving at {base_url}, with the API's docs at /docs. Ctrl+C stops it.", flush=True)


@commands.command("serve", cls=_EnvironmentCommand)
def start_service(
    host: Annotated[
        str,
        typer.Option(help="The address to listen on. The service has no TLS, so expose it only via a proxy."),
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The TCP port. 0 selects a free port.")] = 8000,
    worker_count: Annotated[
        int | None,
        typer.Option(
            "--workers",
            min=1,
            max=256,
            help="The number of processes. By default one for each core, up to 4.",
        ),
    ] = None,
    text_independent: Annotated[
        bool,
        typer.Option(
            "--text-independent", help="Allow verification without a challenge, which accepts replayed audio."
        ),
    ] = False,
    challenge_seconds: Annotated[
        int, typer.Option(min=1, max=3600, help="The time until a challenge expires, in seconds.")
    ] = 120,
    regenerate_keys: Annotated[
        bool, typer.Option("--new-keys", help="Revoke the two default keys and generate new ones.")
    ] = False,
    log_level: Annotated[
        Literal["info", "warning", "error"],
        typer.Option(help="The lowest level to log. info logs each request."),
    ] = "info",
    model_path: options.ModelPath = None,
    lexicon: options.Lexicon = None,
    target_far: options.TargetFar = None,
    store: options.StoreLocation = None,
) -> None:
    """Start the HTTP API and its web page.

    The page at / lets you try your own voice, and /docs describes the API. The first start prints an API key
    and a verify-only key, unless VOXKIN_API_KEY is set; VOXKIN_VERIFY_KEY sets the verify-only key. It needs
    the extra [server].
    """
    if not all(find_spec(module) for module in SERVER_MODULES):
        raise voxkin.InputError("the service needs more packages. Install Voxkin with the extra [server].")
    from voxkin.service.server import ServiceConfig, run_server

    config = ServiceConfig(
        model=str(model_path) if model_path else None,
        lexicon=str(lexicon) if lexicon else None,
        store=store,
        target_far=target_far,
        text_independent=text_independent,
        challenge_seconds=challenge_seconds,
        log_level=log_level,
    )
    run_server(
        config,
        _print_generated_keys,
        _print_address,
        host=host,
        port=port,
        worker_count=worker_count,
        regenerate_keys=regenerate_keys,
    )
