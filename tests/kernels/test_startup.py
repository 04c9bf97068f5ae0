"""What keeps the start of a process short, and the replacements for SciPy functions that it needs."""

import subprocess
import sys

import numba
import numpy as np
import pytest
import scipy.fft
import scipy.special

import voxkin
from voxkin.kernels.jit import compile_kernel
from voxkin.kernels.simd import TILE_LANES, multiply_tile
from voxkin.kernels.softmax import compute_log_softmax, compute_softmax
from voxkin.kernels.spectrum import compute_rfft
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY, DEMO_PROMPT

SLOW_MODULES = {
    "alembic",
    "matplotlib",
    "numba.np.arraymath",
    "numba.np.arrayobj",
    "rich",
    "scipy.fft",
    "scipy.linalg",
    "scipy.special",
    "sqlalchemy.dialects.postgresql",
    "voxkin.cli.train",
    "voxkin.corpus.dataset",
    "voxkin.corpus.training_data",
}
LIST_MODULES_AFTER_COMMAND = """
import atexit, sys
from voxkin.__main__ import run_command
atexit.register(lambda: print(*sys.modules))
run_command()
"""
COUNT_SIGNATURES_AFTER_DEMO = """
import voxkin
from voxkin.kernels import code_alignment, gaussians, precompile, spectrum, trellis
precompile.compile_enrollment_kernels()
precompile.compile_scoring_kernels()
modules = (code_alignment, gaussians, spectrum, trellis)
values = [value for module in modules for value in vars(module).values()]
kernels = [value for value in values if getattr(value, "signatures", None)]
voxkin.demo()
print(*(len(kernel.signatures) for kernel in kernels))
"""


@compile_kernel
def run_multiply_tile(matrices, index, tile, out):
    _, row_count, inner_size = matrices.shape
    multiply_tile(matrices, index * row_count * inner_size, (row_count, inner_size), tile, out)


def add_one(value):
    return value + 1


def run_python(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_verify_command_cached_kernels_imports_no_slow_module(tmp_path):
    store_path = tmp_path / "voices.db"
    test_path = DEMO_AUDIO_DIRECTORY / "owner.opus"
    verifier = voxkin.Verifier(voxkin.load_model(), store_path)
    verifier.enroll("a", sorted(DEMO_AUDIO_DIRECTORY.glob("enrol-*")))
    assert verifier.verify("a", test_path, DEMO_PROMPT)  # fills Numba's cache
    arguments = ["verify", "a", test_path, "--prompt", DEMO_PROMPT, "--store", store_path]
    output = run_python(LIST_MODULES_AFTER_COMMAND, *arguments)
    assert output.startswith("accept")
    assert not SLOW_MODULES & set(output.split())


def test_compare_import_loads_no_store():
    modules = run_python("import sys, voxkin; voxkin.compare; voxkin.align; print(*sys.modules)").split()
    assert "sqlalchemy" not in modules


def test_compile_kernel_cached_callee_is_linked_into_new_caller(monkeypatch, tmp_path):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    assert compile_kernel(add_one)(1) == 2
    callee = compile_kernel(add_one)
    caller = numba.njit(lambda value: 2 * callee(value))
    assert caller(3) == 8
    assert callee(5) == 6
    assert sum(callee.stats.cache_hits.values()) == 1
    [compile_result] = caller.overloads.values()
    functions = compile_result.library._final_module.functions
    assert not [function for function in functions if function.is_declaration and "add_one" in function.name]


def test_precompile_signatures_equal_those_of_demo():
    assert set(run_python(COUNT_SIGNATURES_AFTER_DEMO).split()) == {"1"}


@pytest.mark.parametrize("row_count", [1, 3, 4, 5, 16])
def test_multiply_tile_any_row_count_matches_float64_product(row_count):
    rng = np.random.default_rng(row_count)
    matrices = rng.normal(size=(2, row_count, 7)).astype(np.float32)
    tile = rng.normal(size=(7, TILE_LANES)).astype(np.float32)
    out = np.zeros((row_count + 1, TILE_LANES), np.float32)
    run_multiply_tile(matrices, 1, tile, out)
    np.testing.assert_allclose(out[:-1], matrices[1].astype(np.float64) @ tile, atol=1e-5)
    assert not out[-1].any()


@pytest.mark.parametrize("size", [256, 400, 512])
def test_compute_rfft_float32_frames_matches_scipy(size):
    frames = np.random.default_rng(size).normal(size=(3, 5, size)).astype(np.float32)
    actual = compute_rfft(frames)
    assert actual.dtype == np.complex64
    np.testing.assert_allclose(actual, scipy.fft.rfft(frames.astype(np.float64)), atol=1e-4)


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_large_logits_matches_scipy(axis):
    logits = 100 * np.random.default_rng(axis).normal(size=(6, 9)).astype(np.float32)
    np.testing.assert_allclose(compute_softmax(logits, axis), scipy.special.softmax(logits, axis), atol=1e-6)
    expected = scipy.special.log_softmax(logits, axis)
    np.testing.assert_allclose(compute_log_softmax(logits, axis), expected, atol=1e-4)
