"""The PyTorch kernels, on the CPU and on a GPU if there is one, compared with the equations in float64."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import voxkin
from tests.support.environment import skip_or_fail
from tests.support.reference import (
    compute_component_scores,
    compute_posteriors,
    create_random_bank,
    sample_frames,
)
from voxkin.corpus.data_dir import read_dataset
from voxkin.frontend.features import extract_features
from voxkin.kernels import devices
from voxkin.models.adaptation import MapSettings, adapt
from voxkin.models.em import EmSettings, train_gmm
from voxkin.models.frame_set import FrameSet
from voxkin.models.likelihood import log_likelihoods, select_top_terms, shift_from
from voxkin.models.statistics import accumulate_assigned_stats, collect_statistics
from voxkin.models.vq import VqSettings


@pytest.fixture
def torch():
    try:
        import torch
    except ImportError:
        skip_or_fail("requires the extra [gpu]")
    return torch


@pytest.fixture(params=["torch-cpu", "cuda"])
def device(request, torch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("requires a GPU")
    return request.param


@pytest.fixture
def kernels(device):
    with devices.use_device(device):
        yield devices.get_device_kernels()


@pytest.mark.parametrize(("num_frames", "offset"), [(0, 0), (1, 0), (2500, 0), (2500, 300)])
def test_torch_kernels_match_float64_reference(kernels, monkeypatch, num_frames, offset):
    monkeypatch.setattr(kernels, "_max_block_elements", 9000)  # so that there are many blocks
    rng = np.random.default_rng(num_frames)
    gmm = create_random_bank(rng, 24, 5, offset=offset)
    frames = sample_frames(rng, gmm, num_frames)
    scores = compute_component_scores(gmm, frames)[:, 0]
    posteriors = compute_posteriors(gmm, frames)
    x = frames.astype(np.float64)
    assert_allclose(log_likelihoods(gmm, frames)[:, 0], logsumexp(scores, axis=1), atol=1e-4)

    stats = collect_statistics(gmm, frames)
    assert_allclose(stats.zeroth_order[0], posteriors.sum(axis=0), rtol=1e-4, atol=1e-5)
    assert_allclose(stats.second_order[0], posteriors.T @ x**2, rtol=1e-4, atol=1e-4 * (1 + offset**2))
    assert stats.log_likelihood == pytest.approx(logsumexp(scores, axis=1).sum(), rel=1e-5)

    selection = select_top_terms(gmm, frames, 3)
    assert_allclose(selection.scores, np.sort(scores)[:, ::-1][:, :3], atol=1e-4)
    assert_allclose(np.take_along_axis(scores, selection.component_indices, 1), selection.scores, atol=1e-4)

    assignments = selection.component_indices[:, 0].copy()
    assigned_stats = accumulate_assigned_stats(gmm, frames, assignments)
    assert_allclose(assigned_stats.first_order[0], np.eye(24)[assignments].T @ x, rtol=1e-5, atol=1e-3)

    model_indices = [2, 0]
    for update in ("m", "wmv"):
        speakers = []
        for _ in range(3):
            speaker_stats = collect_statistics(gmm, sample_frames(rng, gmm, 90))
            speakers.append(adapt(gmm, speaker_stats, MapSettings(update=update)))
        expected = []
        for index in model_indices:
            speaker_scores = compute_component_scores(speakers[index], frames)[:, 0]
            selected_scores = np.take_along_axis(speaker_scores, selection.component_indices, 1)
            expected.append(logsumexp(selected_scores, axis=1))
        parameter_offsets = np.stack([shift_from(gmm, speaker) for speaker in speakers])
        actual = selection.compute_adapted_log_likelihoods(parameter_offsets, model_indices)
        assert_allclose(actual, expected, atol=2e-4)


@pytest.fixture(scope="module")
def real_speech_reference(speech_directory):
    """A GMM, frames of real speech, and their zeroth-, first- and second-order statistics in float64."""
    utterances = read_dataset(speech_directory / "background").utterances[::250]
    feature_config = voxkin.load_recipe().features
    features = [extract_features(utterance.recording.read(), feature_config) for utterance in utterances]
    frames = np.concatenate(features)
    gmm = train_gmm(FrameSet([frames]), 64, VqSettings(), EmSettings(iterations=2)).bank
    posteriors = np.concatenate([compute_posteriors(gmm, block) for block in np.array_split(frames, 20)])
    return gmm, frames, [posteriors.T @ frames.astype(np.float64) ** order for order in (0, 1, 2)]


@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_torch_stats_at_any_matmul_precision_are_within_1e_4(
    kernels, torch, real_speech_reference, precision
):
    gmm, frames, (zeroth_order, first_order, second_order) = real_speech_reference
    torch.set_float32_matmul_precision(precision)
    try:
        stats = collect_statistics(gmm, frames)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_allclose(stats.zeroth_order[0], zeroth_order[:, 0], rtol=1e-4)
    assert_allclose(stats.second_order[0], second_order, rtol=1e-4)
    # A first-order sum may be near zero, so its error is relative to its upper bound.
    first_order_errors = np.abs(stats.first_order[0] - first_order) / np.sqrt(zeroth_order * second_order)
    assert first_order_errors.max() < 1e-4


def test_cli_with_device_uses_torch_kernels_and_matches_cpu_scores(
    device, corpus, model_path, run_cli, tmp_path, monkeypatch
):
    from voxkin.kernels.gaussians_torch import TorchKernels

    kernel_names = {
        "accumulate_posterior_sums",
        "accumulate_assigned_sums",
        "select_top_components",
        "compute_adapted_log_likelihoods",
    }
    called_kernels = set()

    def record_calls(method):
        def wrapper(*arguments):
            called_kernels.add(method.__name__)
            return method(*arguments)

        return wrapper

    for name in kernel_names:
        monkeypatch.setattr(TorchKernels, name, record_calls(getattr(TorchKernels, name)))

    device_model_path = tmp_path / "model"
    device_option = f"--device={device}"
    train_options = ["--set=terms=32", "--no-calibration", "--out", device_model_path, device_option]
    exit_code, _, _ = run_cli("train", corpus / "background", *train_options)
    assert exit_code == 0
    evaluate_options = ["--model", device_model_path, "--out", tmp_path / "device", device_option]
    exit_code, _, _ = run_cli("evaluate", corpus / "protocol", *evaluate_options)
    assert exit_code == 0
    assert called_kernels == kernel_names

    called_kernels.clear()
    voxkin.evaluate(corpus / "protocol", model_path, tmp_path / "cpu")
    assert not called_kernels
    device_scores = np.loadtxt(tmp_path / "device" / "scores", usecols=2)
    cpu_scores = np.loadtxt(tmp_path / "cpu" / "scores", usecols=2)
    assert_allclose(device_scores, cpu_scores, atol=0.02)


def test_train_on_cpu_ignores_checkpoints_of_other_device(device, corpus, model_path, tmp_path):
    def interrupt_during_em(stage, done, total):
        if stage.endswith("EM") and 50 < done < total:
            raise KeyboardInterrupt

    output_path = tmp_path / "model"
    arguments = (corpus / "background", voxkin.load_recipe("gmm-ubm", ["terms=32"]), output_path)
    workers = voxkin.Workers(device=device)
    with pytest.raises(KeyboardInterrupt):
        voxkin.train(*arguments, calibration=False, workers=workers, progress=interrupt_during_em)
    voxkin.train(*arguments, calibration=False)
    assert output_path.read_bytes() == model_path.read_bytes()


def test_tensor_cache_evicts_arrays_of_freed_models(kernels):
    rng = np.random.default_rng(0)
    initial_size = len(kernels._tensor_cache)
    for _ in range(20):  # a new bank may reuse the address of a freed one
        gmm = create_random_bank(rng, 4, 3)
        frames = rng.normal(size=(9, 3))
        expected = compute_component_scores(gmm, frames).argmax(axis=2)
        assert_array_equal(select_top_terms(gmm, frames, 1).component_indices, expected)
    del gmm
    gc.collect()
    assert len(kernels._tensor_cache) <= initial_size


@pytest.mark.parametrize(("device_name", "message"), [("cuda:99", "PyTorch finds"), ("gpu", "Use cpu, cuda")])
def test_train_with_unavailable_device_fails_before_reading_data(
    torch, run_cli, tmp_path, device_name, message
):
    exit_code, _, stderr = run_cli("train", tmp_path, "--out", tmp_path / "model", "--device", device_name)
    assert exit_code == 2
    assert message in stderr


def test_workers_without_pytorch_error_names_gpu_extra(monkeypatch):
    monkeypatch.setattr(devices, "find_spec", lambda _: None)
    with pytest.raises(voxkin.InputError, match=r"\[gpu\]"):
        voxkin.Workers(device="cuda:98")
