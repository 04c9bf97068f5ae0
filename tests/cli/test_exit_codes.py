"""No failure exits with a code that a script would read as a decision."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("error", "expected_code", "message"),
    [
        (MemoryError(), 4, "out of memory"),
        (KeyError("s64"), 4, "Traceback"),
        (EOFError(), 4, "EOFError"),
        (BrokenPipeError(32, "Broken pipe"), 4, "Broken pipe"),
        (SystemExit(3), 4, "exit status 3"),
        (SystemExit("no backend"), 4, "no backend"),
        (OSError(28, "No space left on device"), 2, "No space"),
        (KeyboardInterrupt(), 130, ""),
    ],
    ids=repr,
)
def test_verify_failure_has_no_decision_code(run_cli, monkeypatch, error, expected_code, message):
    def raise_error(*_arguments, **_options):
        raise error

    monkeypatch.setattr("voxkin.Verifier", raise_error)
    for name in ("stdout", "stderr"):  # restores them, because Typer replaces them after a broken pipe
        monkeypatch.setattr(sys, name, getattr(sys, name))
    exit_code, stdout, stderr = run_cli("verify", "a", "a.wav")
    assert (exit_code, stdout) == (expected_code, "")
    assert message in stderr


def test_command_closed_stdout_has_no_decision_code():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "wb") as stdout:
        command = [sys.executable, "-u", "-m", "voxkin", "--version"]
        process = subprocess.run(command, stdout=stdout, stderr=subprocess.DEVNULL, check=False)
    assert process.returncode == 4


def test_command_failed_import_has_no_decision_code():
    program = (
        "import runpy, sys; sys.modules['typer'] = None; runpy.run_module('voxkin', run_name='__main__')"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert process.returncode == 4
    assert "typer" in process.stderr
