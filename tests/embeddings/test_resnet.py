"""The residual network, its augmentation and its training."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import voxkin
from tests.support.environment import skip_or_fail
from voxkin.frontend.mfcc import mel_energies
from voxkin.frontend.noise_synthesis import SYNTHESIZERS
from voxkin.models.resnet import ResNetConfig, normalize_log_energies

FEATURES = voxkin.load_recipe("resnet").features


@pytest.fixture(scope="module")
def torch():
    try:
        import torch
    except ImportError:
        skip_or_fail("needs the extra [training]")
    return torch


@pytest.fixture(scope="module")
def simulator(torch):
    from voxkin.frontend.channel_simulator import ChannelSimulator
    from voxkin.frontend.waveform_sampler import WaveformSampler

    speakers = list(np.random.default_rng(0).standard_normal((3, 40_000)))
    return ChannelSimulator(WaveformSampler(speakers, torch.device("cpu")), FEATURES, 0.3, clip_count=2)


@pytest.mark.parametrize("frame_count", [1, 7, 120])
def test_extract_embedding_matches_pytorch_network(torch, frame_count):
    from voxkin.models.resnet_torch import TrainableResNet

    torch.manual_seed(0)
    network = TrainableResNet(ResNetConfig(num_channels=4, embedding_dim=8), band_count=30)
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    for _ in range(20):  # moves the statistics of batch normalization
        network(torch.randn(8, 40, 30))
    frames = np.random.default_rng(0).normal(10, 3, (frame_count, 30)).astype(np.float32)
    expected = (
        network.eval()(normalize_log_energies(torch.from_numpy(frames)[None], torch))[0].detach().numpy()
    )
    actual = network.export_network().extract_embedding(frames)
    assert_allclose(actual, expected, atol=0.02 * np.abs(expected).max())  # the weights are float16


def test_normalize_log_energies_ignores_gain_and_equalization():
    rng = np.random.default_rng(0)
    frames = rng.normal(10, 1, (50, 20))
    filtered_frames = frames + 7 + rng.uniform(-1, 1, 20)
    assert_allclose(normalize_log_energies(filtered_frames), normalize_log_energies(frames), atol=0.01)


def test_compute_stft_matches_inference_front_end(torch, simulator):
    from voxkin.frontend.mfcc import build_mfcc_tables

    samples = np.random.default_rng(0).normal(0.1, 0.1, 8000).astype(np.float32)
    powers = simulator.compute_stft(torch.from_numpy(samples)[None])[0].abs().square().numpy()
    assert_allclose(
        powers @ build_mfcc_tables(FEATURES).mel_filters, mel_energies(samples, FEATURES), rtol=2e-3
    )


def test_simulate_channels_equal_indices_share_long_term_spectrum(torch, simulator):
    torch.manual_seed(0)
    spectra = torch.fft.rfft(torch.randn(16, simulator.sample_count))
    long_term_spectra = simulator.simulate_channels(spectra, torch.arange(8).repeat(2)).mean(1)
    distances = torch.cdist(long_term_spectra[:8], long_term_spectra[8:])
    assert distances.argmin(1).tolist() == list(range(8))


def test_sample_spectra_speed_scales_frequency(torch):
    from voxkin.frontend.waveform_sampler import WaveformSampler

    tone = np.sin(2 * np.pi * 1000 / 16000 * np.arange(32000))
    sampler = WaveformSampler([tone], torch.device("cpu"))
    spectra = sampler.sample_spectra(sampler.sample_speakers(1, 3), (0.75, 1, 1.25), 16000)
    assert spectra.abs().argmax(1).tolist() == [750, 1000, 1250]


def test_muon_step_matches_pytorch_optimizer(torch):
    from voxkin.models.muon import Muon

    torch.manual_seed(0)
    actual, expected = (torch.nn.Parameter(torch.ones(24, 8)) for _ in range(2))
    optimizers = [
        Muon([actual], lr=0.1, weight_decay=0.1),
        torch.optim.Muon([expected], lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for gradient in torch.randn(3, 24, 8):
        actual.grad, expected.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_allclose(actual.detach(), expected.detach(), atol=0.01)  # PyTorch's uses bfloat16


@pytest.mark.parametrize("synthesize", SYNTHESIZERS)
def test_synthesizer_any_seed_gives_unit_rms(synthesize):
    for seed in range(20):
        waveform = synthesize(np.arange(8000) / 8000, np.random.default_rng(seed))
        assert np.sqrt(np.mean(waveform**2)) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("device", ["torch-cpu", "cuda"])
def test_train_resnet_recipe_separates_unseen_speakers(torch, corpus, tmp_path, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    overrides = (
        "resnet.steps=25 resnet.batch_size=28 resnet.num_channels=8 resnet.num_blocks=0 norm.method=none"
    )
    recipe = voxkin.load_recipe("resnet-8k", overrides.split())
    workers = voxkin.Workers(device=device)
    voxkin.train(corpus / "background", recipe, tmp_path / "model", calibration=False, workers=workers)
    assert voxkin.evaluate(corpus / "protocol", tmp_path / "model", tmp_path).eer < 0.25
