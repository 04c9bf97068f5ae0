"""The `voxkin` command: its subcommands and global options."""

import atexit
import gc
import logging
import sys
from importlib import import_module
from typing import Annotated

import typer
from typer.models import CommandInfo

from voxkin.cli.exit_codes import FAILURE_EXIT_CODE, INTERRUPT_EXIT_CODE, exit_on_failure, exit_with_message
from voxkin.kernels.blas import preload_blas

# The modules of this package that define `commands`, in the order of the help text, and whether these form a
# group with the module's name.
COMMAND_MODULES = {
    "verify": False,
    "batch": False,
    "diarize": False,
    "speakers": True,
    "groups": True,
    "models": True,
    "serve": False,
    "keys": True,
    "store": True,
    "cache": True,
    "train": False,
    "evaluate": False,
}
LATENCY_SENSITIVE_COMMANDS = ("align", "compare", "demo", "enroll", "identify", "verify")
HELP_OPTIONS = ("-h", "--help")
HELP_TEXT = (
    "Speaker verification: enroll a voice, then decide whether a recording is that person.\n\n"
    "Results go to stdout, and progress and warnings to stderr. Invalid usage or input exits with "
    "code 2, and any other failure with code 4."
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version  # slow to import

        print(version("voxkin"))
        raise typer.Exit


def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def _import_commands(module_name: str) -> typer.Typer:
    commands: typer.Typer = import_module(f"voxkin.cli.{module_name}").commands
    return commands


def _find_command(command_name: str) -> CommandInfo | None:
    """Return the top-level command `command_name`, without importing the modules after its own."""
    module_names = [name for name, is_group in COMMAND_MODULES.items() if not is_group]
    commands = (command for name in module_names for command in _import_commands(name).registered_commands)
    return next((command for command in commands if command.name == command_name), None)


def build_app(command_name: str = "") -> typer.Typer:
    """Return the application with only the command or group `command_name`, or with all if there is none.

    Typer builds the parser of every registered command on each run.
    """
    app = typer.Typer(
        callback=_parse_global_options,
        help=HELP_TEXT,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": list(HELP_OPTIONS)},
    )
    if COMMAND_MODULES.get(command_name):
        app.add_typer(_import_commands(command_name), name=command_name)
    elif command := _find_command(command_name):
        app.registered_commands.append(command)
    else:
        for module_name, is_group in COMMAND_MODULES.items():
            app.add_typer(_import_commands(module_name), name=module_name if is_group else None)
    return app


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because progress bars replace it while they are drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno > logging.INFO else ""
        print(prefix + record.getMessage(), file=sys.stderr)


def main() -> None:
    """Run a command. A failure prints one error message, and exits with none of the decision codes."""
    # Imports allocate many objects and little garbage. Collecting during them and at exit would take a third
    # of a short command's time.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    logger = logging.getLogger("voxkin")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)
    with exit_on_failure():
        _run_app()


def _run_app() -> None:
    command_name = sys.argv[1] if len(sys.argv) > 1 else ""
    if command_name in LATENCY_SENSITIVE_COMMANDS and set(HELP_OPTIONS).isdisjoint(sys.argv):
        preload_blas()
    try:
        build_app(command_name)(prog_name="voxkin")
    except SystemExit as exit_request:
        if exit_request.code == INTERRUPT_EXIT_CODE:
            # Its traceback is in a reference cycle, and soxr reports each resampler that is left at exit.
            atexit.unregister(gc.freeze)
        # Typer exits with 1 on a closed stdout or an EOFError, and uvicorn with 1 or 3 if it can't start.
        cause = exit_request.__context__
        is_failure = exit_request.code in (1, 3) or isinstance(exit_request.code, str)
        if is_failure and not isinstance(cause, typer.Exit):
            reason = repr(cause.__cause__ or cause) if cause else f"exit status {exit_request.code}"
            exit_with_message(FAILURE_EXIT_CODE, f"the command failed ({reason}).")
        raise
