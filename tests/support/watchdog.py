"""A CPU time limit that turns an infinite loop into a test failure. It does not measure speed."""

import signal
from contextlib import contextmanager

MAX_CPU_SECONDS = 20  # a case takes milliseconds, apart from first imports


class CpuTimeExceededError(Exception):
    """Not a `TimeoutError`, which the readers would report as an `InputError`."""


@contextmanager
def limit_cpu_time(seconds=MAX_CPU_SECONDS):
    """Interrupt Python code or a regular expression after `seconds` of CPU time. Needs the main thread."""

    def raise_error(signal_number, frame):
        raise CpuTimeExceededError(f"no result after {seconds} s of CPU time")

    previous_handler = signal.signal(signal.SIGPROF, raise_error)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous_handler)
