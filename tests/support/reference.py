"""Slow float64 reference implementations that share no code with Voxkin, and random test models."""

import kaldi_native_fbank as knf
import numpy as np
from scipy.special import logsumexp
from scipy.stats import norm

from voxkin.models.bank import GaussianBank

# Each ONNX model family's window type and sample scale.
FBANK_OPTIONS = {"wespeaker": ("hamming", 32768), "3d-speaker": ("povey", 1)}


def compute_component_scores(bank, frames):
    """Return log w·N(x), (frames, states, components)."""
    x = np.asarray(frames, dtype=np.float64)[:, None, None, :]
    return np.log(bank.weights) + norm.logpdf(x, bank.means, np.sqrt(bank.variances)).sum(axis=-1)


def compute_posteriors(gmm, frames):
    """Return P(component | frame), (frames, components)."""
    scores = compute_component_scores(gmm, frames)[:, 0]
    return np.exp(scores - logsumexp(scores, axis=1, keepdims=True))


def create_random_bank(rng, num_components, dimensions, num_states=1, offset=0.0):
    shape = (num_states, num_components, dimensions)
    weights = rng.dirichlet(np.full(num_components, 5.0), num_states)
    means = offset + rng.normal(size=shape)
    variances = rng.uniform(0.4, 2, shape)
    return GaussianBank(weights, means, variances)


def sample_frames(rng, gmm, num_frames):
    components = rng.choice(gmm.num_components, num_frames, p=gmm.weights[0])
    return rng.normal(gmm.means[0, components], np.sqrt(gmm.variances[0, components])).astype(np.float32)


def compute_kaldi_fbank(samples, family):
    """Compute the input of an ONNX model of `family` with kaldi-native-fbank, as its authors do.

    `samples` are at 16 kHz, in [−1, 1].
    """
    window_type, sample_scale = FBANK_OPTIONS[family]
    options = knf.FbankOptions()
    options.frame_opts.dither = 0
    options.frame_opts.window_type = window_type
    options.mel_opts.num_bins = 80
    extractor = knf.OnlineFbank(options)
    extractor.accept_waveform(16000, (samples * sample_scale).tolist())
    extractor.input_finished()
    fbank = np.array([extractor.get_frame(t) for t in range(extractor.num_frames_ready)], np.float32)
    return fbank - fbank.mean(axis=0)
