"""Fixtures shared by all tests. Treat the corpora and the model file as read-only."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from synthetic_voices import write_corpus

import voxkin
from tests.support.environment import OptionalModule, get_shared_directory, skip_or_fail
from tests.support.postgres import find_program_directory, start_postgres
from tests.support.prompted_corpus import write_prompted_corpus
from voxkin.cli.main import main
from voxkin.serialization.installed_models import SUGGESTION_MARKER_FILE

THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def pytest_configure(config):
    # There is one xdist worker per core, so BLAS and PyTorch thread pools would only oversubscribe the CPU.
    # The workers start after this hook, and inherit the environment.
    if config.getoption("numprocesses", default=0):
        for variable in THREAD_COUNT_VARIABLES:
            os.environ.setdefault(variable, "1")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Give each worker its own feature cache, so that tests neither read nor fill the developer's."""
    cache_directory = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VOXKIN_CACHE", str(cache_directory))
        patch.setenv("VOXKIN_CACHE_KEEP", "1")  # many tests train on the same corpus
        patch.delenv("VOXKIN_ENCRYPTION_KEY", raising=False)
        patch.delenv("VOXKIN_CACHE_GB", raising=False)
        yield
    shutil.rmtree(cache_directory)


@pytest.fixture(scope="session", autouse=True)
def isolated_user_directories(tmp_path_factory):
    """Keep the developer's installed models and choice of default out of the tests, and the reverse."""
    models_directory = tmp_path_factory.mktemp("models")
    (models_directory / SUGGESTION_MARKER_FILE).touch()  # so that no test's stderr depends on the order
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VOXKIN_MODELS", str(models_directory))
        yield


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Return `build_directory(name, write_files)`, for fixtures that are too slow to build in every worker.

    The first worker to ask for `name` calls `write_files(directory)`. All workers get that directory.
    """
    run_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_directory = run_directory.parent

    def build_directory(name, write_files):
        directory = run_directory / f"shared-{name}"
        completion_marker = run_directory / f"shared-{name}.done"
        with FileLock(run_directory / f"shared-{name}.lock"):
            if not completion_marker.exists():
                shutil.rmtree(directory, ignore_errors=True)  # left by a worker whose build failed
                directory.mkdir()
                write_files(directory)
                completion_marker.touch()
        return directory

    return build_directory


@pytest.fixture(scope="session")
def sphere_samples():
    return get_shared_directory("formats")


@pytest.fixture(scope="session")
def speech_directory():
    """The real speech corpora, unpacked once per machine."""
    unpack_script = get_shared_directory("speech") / "unpack.py"
    directory = Path(os.environ.get("VOXKIN_SPEECH", Path.home() / ".cache" / "voxkin-speech"))
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_name(f"{directory.name}.lock")):
        subprocess.run([sys.executable, unpack_script, directory], check=True)
    return directory


@pytest.fixture(scope="session")
def corpus(build_once):
    """Synthetic voices without transcripts, in `background/` and `protocol/`."""
    return build_once("corpus", write_corpus)


@pytest.fixture(scope="session")
def prompted_corpus(build_once):
    """Synthetic voices with transcripts, in `background/` and `protocol/`, and their `lexicon`."""
    return build_once("prompted-corpus", write_prompted_corpus)


@pytest.fixture(scope="session")
def model_path(build_once, corpus):
    """A small, uncalibrated GMM-UBM model file."""

    def train_model(directory):
        recipe = voxkin.load_recipe("gmm-ubm", ["terms=32"])
        voxkin.train(corpus / "background", recipe, directory / "model.voxkin", calibration=False)

    return build_once("gmm-ubm-model", train_model) / "model.voxkin"


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Return a function that runs the CLI in this process and returns (exit code, stdout, stderr)."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["voxkin", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        captured = capsys.readouterr()
        return exit_info.value.code, captured.out, captured.err

    return run_command


@pytest.fixture(scope="session")
def postgres_server():
    """Start a PostgreSQL server for this worker, on a private Unix socket."""
    if not find_program_directory():
        skip_or_fail("needs the PostgreSQL server programs in /usr/lib/postgresql")
    with start_postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def store_location(request, tmp_path):
    """The path or URL of an empty store, once for each database backend."""
    if request.param == "sqlite":
        return tmp_path / "new" / "voices.db"
    return request.getfixturevalue("postgres_server").create_database()


@pytest.fixture
def small_simulations(monkeypatch):
    """Fewer recordings in each of calibration's simulated channels, for tests that do not measure the FAR."""
    monkeypatch.setattr("voxkin.workflows.simulated_trials.MAX_TESTS", 12)
    monkeypatch.setattr("voxkin.workflows.simulated_trials.MANY_MODELS_MAX_TESTS", 12)
    monkeypatch.setattr("voxkin.workflows.simulated_trials.LONG_TEST_SECONDS", (6, 8))
    monkeypatch.setattr("voxkin.workflows.simulated_trials.MAX_ENROLLMENT_UTTERANCES", 1)


@pytest.fixture
def wideband_enrollment_only(monkeypatch):
    """Skip enrolling the telephone subsystems, which score no trial of a wideband protocol."""
    monkeypatch.setattr(
        "voxkin.inference.enrollment._select_required_subsystems",
        lambda model, *_: [name for name, bandwidth in model.bandwidths.items() if bandwidth != "narrow"],
    )


def pytest_pycollect_makemodule(module_path, parent):
    return OptionalModule.from_parent(parent, path=module_path)
