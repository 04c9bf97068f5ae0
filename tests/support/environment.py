"""Locate the data and programs that tests need from outside the repository."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
SHARED_DIRECTORY = REPOSITORY_ROOT.parent / "shared"


def skip_or_fail(reason):
    """Skip the current test, or fail it in CI, where every dependency must be installed."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def get_shared_directory(name):
    directory = SHARED_DIRECTORY / name
    if not directory.is_dir():
        skip_or_fail(f"needs ../shared/{name} beside the checkout")
    return directory


# The test files that import an extra at module level, and a module of that extra.
REQUIRED_MODULES = {
    "embeddings/test_onnx.py": "onnx",
    "embeddings/test_onnx_exports.py": "onnx",
    "embeddings/test_onnx_optimization.py": "onnx",
    "service/test_uploads.py": "fastapi",
    "training/test_speech_classifier.py": "torch",
    "workflows/test_install_model.py": "onnx",
}


class OptionalModule(pytest.Module):
    """A test file that is skipped without being imported if its entry in `REQUIRED_MODULES` is missing."""

    def collect(self):
        module_name = REQUIRED_MODULES.get(f"{self.path.parent.name}/{self.path.name}")
        if module_name and not find_spec(module_name):
            skip_or_fail(f"needs {module_name}: run with --all-extras")
        return super().collect()
