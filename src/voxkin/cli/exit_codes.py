"""The exit codes. Scripts read 0, 1 and 3 as decisions, so no failure may end with one of them."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from voxkin.errors import ClusterError, InputError

DECISION_EXIT_CODES = {"accept": 0, "reject": 1, "undecided": 3}
INPUT_ERROR_EXIT_CODE = 2
FAILURE_EXIT_CODE = 4
INTERRUPT_EXIT_CODE = 130  # 128 + SIGINT, as shells report it


@contextmanager
def exit_on_failure() -> Iterator[None]:
    """Convert any exception to a message and an exit code. Python's own code for one is 1."""
    try:
        yield
    except SystemExit:
        raise
    except KeyboardInterrupt:
        sys.exit(INTERRUPT_EXIT_CODE)
    except (InputError, ClusterError) as error:
        exit_with_message(INPUT_ERROR_EXIT_CODE, str(error))
    except OSError as error:
        path_prefix = f"{error.filename}: " if error.filename else ""
        message = f"{path_prefix}{error.strerror or error}. Check the path and the free disk space."
        exit_with_message(INPUT_ERROR_EXIT_CODE, message)
    except MemoryError:
        exit_with_message(FAILURE_EXIT_CODE, "out of memory. Free some memory, or use less audio.")
    except BaseException:
        exit_with_message(FAILURE_EXIT_CODE, "an internal error occurred.", show_traceback=True)


def exit_with_message(exit_code: int, message: str, *, show_traceback: bool = False) -> NoReturn:
    """Print `message` to stderr, and exit with `exit_code` even if printing fails."""
    try:
        if show_traceback:
            traceback.print_exc()
        print(f"error: {message}", file=sys.stderr)
    finally:
        sys.exit(exit_code)
