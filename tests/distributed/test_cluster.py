import re
import shutil
import signal
import socket
from importlib.util import find_spec

import numpy as np
import pytest

import voxkin
from tests.support.clusters import start_dask_cluster
from tests.support.environment import skip_or_fail
from tests.support.file_trees import list_files
from voxkin.distributed import cluster as cluster_module
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY

SMALL_RECIPE = voxkin.load_recipe("gmm-ubm", ["terms=32"])  # the recipe of `model_path`
# Each pass over the data is a round trip to the cluster, so the comparisons use few iterations.
FEW_ITERATIONS = ["vq.iterations=1", "em.iterations=1"]


@pytest.fixture(scope="module", autouse=True)
def _require_dask():
    if not find_spec("distributed"):
        skip_or_fail("needs the extra [cluster]")


@pytest.fixture(scope="module")
def cluster_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster")


@pytest.fixture(scope="module")
def scheduler_address(cluster_directory):
    with start_dask_cluster(cluster_directory, 2) as (address, _):
        yield address


def list_cache_keys(directory):
    return {path.name for path in list_files(directory)}


def test_train_on_cluster_caches_on_workers_and_matches_local_model(
    scheduler_address, cluster_directory, corpus, model_path, run_cli, tmp_path, monkeypatch
):
    worker_caches = [cluster_directory / "cache0", cluster_directory / "cache1"]
    for directory in worker_caches:  # other tests may have used this cluster
        shutil.rmtree(directory, ignore_errors=True)
    monkeypatch.setenv("VOXKIN_CACHE", str(tmp_path / "local-cache"))
    monkeypatch.chdir(corpus)
    options = ["--set=terms=32", "--no-calibration", "--cluster", scheduler_address]
    exit_code, _, _ = run_cli("train", "background", "--out", tmp_path / "model", *options)
    assert exit_code == 0
    assert (tmp_path / "model").read_bytes() == model_path.read_bytes()

    first_keys, second_keys = map(list_cache_keys, worker_caches)
    utterance_count = len(list(corpus.glob("background/*/*.wav")))
    assert first_keys.isdisjoint(second_keys)
    assert len(first_keys) + len(second_keys) == utterance_count
    assert min(len(first_keys), len(second_keys)) > 0.3 * utterance_count
    assert not list_cache_keys(tmp_path / "local-cache")

    monkeypatch.delenv("VOXKIN_CACHE_KEEP")
    options += ["--set=terms=2", "--set=vq.iterations=1", "--set=em.iterations=1"]
    assert run_cli("train", "background", "--out", tmp_path / "second-model", *options)[0] == 0
    assert not any(map(list_cache_keys, worker_caches))


@pytest.mark.parametrize(
    ("recipe_name", "overrides"),
    [
        (
            "gmm-ubm",
            "terms=16 vq.iterations=1 em.iterations=2 "
            "cohorts.label=gender cohorts.assign_terms=4 norm.method=s norm.speakers=6 norm.segments=6",
        ),
        (
            "ivector",
            "ivector.terms=8 ivector.size=6 ivector.iterations=2 ivector.vq.iterations=1 "
            "ivector.em.iterations=1 simulation.copies=2 norm.method=none",
        ),
    ],
    ids=["gmm-ubm", "ivector"],
)
def test_calibrated_training_and_evaluation_on_cluster_match_local(
    scheduler_address, corpus, tmp_path, recipe_name, overrides
):
    recipe = voxkin.load_recipe(recipe_name, overrides.split())

    def train_and_evaluate(output_directory, workers):
        voxkin.train(corpus / "background", recipe, output_directory / "model", workers=workers)
        voxkin.evaluate(corpus / "protocol", output_directory / "model", output_directory, workers=workers)
        return [(output_directory / name).read_bytes() for name in ("model", "scores")]

    with voxkin.Cluster(scheduler_address) as cluster:
        actual = train_and_evaluate(tmp_path / "cluster", cluster)
    assert actual == train_and_evaluate(tmp_path / "local", voxkin.Workers())


def test_prompted_training_and_evaluation_on_cluster_match_local(
    scheduler_address, speech_directory, tmp_path
):
    data = tmp_path / "data"
    data.mkdir()
    for name in ("wav.scp", "utt2spk", "text"):
        lines = (speech_directory / "background" / name).read_text().splitlines(keepends=True)
        (data / name).write_text("".join(lines[:40]))
    # Two of the twenty test utterances of each speaker.
    protocol = shutil.copytree(
        speech_directory / "digits", tmp_path / "protocol", ignore=shutil.ignore_patterns("wav")
    )
    for name in ("trials", "replays"):
        lines = (protocol / name).read_text().splitlines(keepends=True)
        (protocol / name).write_text("".join(line for line in lines if re.search(r"-t0[01] ", line)))
    overrides = [
        "hmm.mixtures=2",
        "hmm.flat_iterations=2",
        "hmm.split_iterations=1",
        "classifier.width=8",
        "norm.method=none",
    ]
    recipe = voxkin.load_recipe("prompted-8k", overrides)

    def train_and_evaluate(output_directory, workers):
        voxkin.train(data, recipe, output_directory / "model", calibration=False, workers=workers)
        voxkin.evaluate(protocol, output_directory / "model", output_directory, workers=workers)
        return [(output_directory / name).read_bytes() for name in ("model", "scores", "replay_scores")]

    with voxkin.Cluster(scheduler_address) as cluster:
        actual = train_and_evaluate(tmp_path / "cluster", cluster)
    assert all(actual)
    assert actual == train_and_evaluate(tmp_path / "local", voxkin.Workers())


def test_features_and_reproduce_on_cluster_match_local(scheduler_address, corpus, run_cli, tmp_path):
    data = corpus / "background"
    overrides = [f"--set={override}" for override in ("terms=4", *FEW_ITERATIONS)]
    for name, cluster_options in {"local": [], "cluster": ["--cluster", scheduler_address]}.items():
        options = ["--out", tmp_path / name, *cluster_options]
        assert run_cli("features", data, *options)[0] == 0
        assert run_cli("reproduce", "neiberg2001", data, corpus / "protocol", *overrides, *options)[0] == 0
    for name in ("feats.ark", "tables.md"):
        assert (tmp_path / "cluster" / name).read_bytes() == (tmp_path / "local" / name).read_bytes()


def test_train_on_cluster_unreadable_file_reports_its_path(scheduler_address, corpus, run_cli, tmp_path):
    data = shutil.copytree(corpus / "background", tmp_path / "data")
    (data / "s3/0.wav").write_text("not audio")
    exit_code, _, stderr = run_cli("train", data, "--out", tmp_path / "model", "--cluster", scheduler_address)
    assert exit_code == 2
    assert "s3/0.wav" in stderr


def test_cluster_worker_without_device_or_version_raises(scheduler_address, monkeypatch):
    with pytest.raises(voxkin.InputError, match=r"worker tcp://.*cuda:99"):
        voxkin.Cluster(scheduler_address, device="cuda:99")
    monkeypatch.setattr(cluster_module, "compute_source_digest", lambda: "another version")
    with pytest.raises(voxkin.InputError, match="lacks this version of Voxkin"):
        voxkin.Cluster(scheduler_address)


def test_train_on_cluster_survives_killed_worker_and_reports_killed_scheduler(
    corpus, model_path, tmp_path, monkeypatch
):
    def train_and_kill(cluster, process):
        def kill_during_em(stage, completed, total):
            if stage.endswith("EM") and completed > 30:
                process.send_signal(signal.SIGKILL)

        voxkin.train(
            corpus / "background",
            SMALL_RECIPE,
            tmp_path / "model",
            calibration=False,
            workers=cluster,
            progress=kill_during_em,
        )

    monkeypatch.setenv("VOXKIN_CACHE", str(tmp_path / "local-cache"))
    monkeypatch.setattr(cluster_module, "WORKER_REFRESH_SECONDS", 0.2)
    with start_dask_cluster(tmp_path, 2) as (address, processes), voxkin.Cluster(address) as cluster:
        scheduler, first_worker, _ = processes
        train_and_kill(cluster, first_worker)
        assert first_worker.poll() == -signal.SIGKILL
        assert (tmp_path / "model").read_bytes() == model_path.read_bytes()
        assert list_cache_keys(tmp_path / "cache0") < list_cache_keys(tmp_path / "cache1")

        cluster._client._timeout = 0.2  # or Dask tries to reconnect for CONNECT_TIMEOUT_SECONDS
        with pytest.raises(voxkin.ClusterError, match="the scheduler was lost"):
            train_and_kill(cluster, scheduler)


class FailingWorkers(voxkin.Workers):
    """Raises `ClusterError` once `report_progress` has seen a stage that starts with `stage_prefix`."""

    def __init__(self, stage_prefix):
        super().__init__()
        self.stage_prefix = stage_prefix
        self.has_failed = False

    def report_progress(self, stage, *_):
        self.has_failed |= stage.startswith(self.stage_prefix)

    def map(self, job, items):
        if self.has_failed:
            raise voxkin.ClusterError("connection lost")
        return super().map(job, items)


def test_train_cluster_error_in_calibration_propagates_and_keeps_checkpoints(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("VOXKIN_CACHE", str(tmp_path))
    workers = FailingWorkers("Calibration")
    recipe = voxkin.load_recipe("gmm-ubm", ["terms=4", *FEW_ITERATIONS])
    with pytest.raises(voxkin.ClusterError):
        voxkin.train(
            corpus / "background",
            recipe,
            tmp_path / "model",
            workers=workers,
            progress=workers.report_progress,
        )
    assert not (tmp_path / "model").exists()
    assert list_cache_keys(tmp_path / "training-checkpoints")


def test_reproduce_cluster_error_propagates_and_writes_no_tables(corpus, tmp_path):
    workers = FailingWorkers("2 components")
    with pytest.raises(voxkin.ClusterError):
        voxkin.reproduce(
            "neiberg2001",
            corpus / "background",
            corpus / "protocol",
            tmp_path,
            changes=["terms=8"],
            workers=workers,
            progress=workers.report_progress,
        )
    assert not (tmp_path / "tables.md").exists()


def test_cluster_without_workers_raises(monkeypatch):
    from distributed import LocalCluster

    monkeypatch.setattr(cluster_module, "WORKER_TIMEOUT_SECONDS", 0.3)
    with (
        LocalCluster(
            n_workers=0,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        ) as scheduler,
        pytest.raises(voxkin.ClusterError, match="it has no workers"),
    ):
        voxkin.Cluster(scheduler.scheduler_address)


def test_cluster_address_without_scheduler_raises(monkeypatch):
    monkeypatch.setattr(cluster_module, "CONNECT_TIMEOUT_SECONDS", 0.2)
    # One socket refuses connections, and the other accepts them but never responds.
    with socket.socket() as refusing_socket, socket.create_server(("127.0.0.1", 0)) as silent_socket:
        refusing_socket.bind(("127.0.0.1", 0))
        refusing_address = f"127.0.0.1:{refusing_socket.getsockname()[1]}"
        silent_address = f"127.0.0.1:{silent_socket.getsockname()[1]}"
        addresses = [f"{scheme}://{refusing_address}" for scheme in ("tcp", "http", "tls")]
        for address in (*addresses, "", silent_address):
            with pytest.raises(voxkin.ClusterError, match="no Dask scheduler responds"):
                voxkin.Cluster(address)


def test_cluster_without_dask_reports_extra(monkeypatch):
    monkeypatch.setattr(cluster_module, "find_spec", lambda _: None)
    with pytest.raises(voxkin.InputError, match=r"\[cluster\]"):
        voxkin.Cluster("unused")


def test_embed_and_score_on_cluster_match_local_results(scheduler_address, model_path, tmp_path, monkeypatch):
    monkeypatch.chdir(DEMO_AUDIO_DIRECTORY)  # not the workers' directory
    trials_path = tmp_path / "trials"
    trials_path.write_text("owner.opus impostor.opus\nowner.opus absent.opus\n")
    with voxkin.Cluster(scheduler_address) as workers:
        vectors = voxkin.embed("owner.opus", workers=workers).vectors
        scores = voxkin.score(trials_path, ".", model_path, workers=workers).scores
    assert np.array_equal(vectors, voxkin.embed("owner.opus").vectors)
    assert np.array_equal(scores, voxkin.score(trials_path, ".", model_path).scores, equal_nan=True)


def test_search_on_cluster_equals_local_search(scheduler_address, tmp_path):
    verifier = voxkin.Verifier(store=tmp_path / "voices.db")
    verifier.enroll("a", sorted(DEMO_AUDIO_DIRECTORY.glob("enrol-*")))
    recordings = [DEMO_AUDIO_DIRECTORY / "owner.opus", tmp_path / "missing.wav"]
    with voxkin.Cluster(scheduler_address) as cluster:
        result = verifier.search("a", recordings, workers=cluster)
    assert [match.reason_code for match in result.recordings] == ["match", "unreadable_audio"]
    assert result == verifier.search("a", recordings)
