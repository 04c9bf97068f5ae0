"""A small feed-forward network that predicts each frame's HMM state from 0.33 s of context.

Maximum-likelihood GMMs model each state independently. This network is trained discriminatively,
which is what utterance verification needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from voxkin.arrays import Float32, Int32, Int64, StateDict
from voxkin.cache.checkpoints import NO_CHECKPOINT, Checkpoint
from voxkin.config_base import BaseConfig
from voxkin.kernels.adam import apply_adam_update
from voxkin.kernels.executor import ALL_CORES, Workers, serial_blas
from voxkin.kernels.softmax import compute_log_softmax, compute_softmax
from voxkin.progress import ProgressCallback, ignore_progress, track_progress

CONTEXT_OFFSETS = np.array([-16, -12, -9, -6, -4, -2, 0, 2, 4, 6, 9, 12, 16])  # in frames
# A batch is split into a fixed number of shards, so that the result does not depend on the thread count.
NUM_SHARDS = 2
SHARD_FRAMES = 384
MIN_STEPS = 300
PEAK_LEARNING_RATE = 2e-3
WARMUP_FRACTION = 0.03
BLOCK_FRAMES = 1024
CHECKPOINT_STEPS = 500

LabeledUtterance = tuple[NDArray[np.floating], Int32]  # frames, and each frame's state


class ClassifierConfig(BaseConfig):
    """State classifier options: the recipe's `classifier.*` keys."""

    width: int = Field(default=320, ge=1, le=4096)
    layers: int = Field(default=3, ge=1, le=12)
    epochs: float = Field(default=1.5, ge=0, le=1000)
    jitter: float = Field(default=0.4, ge=0, le=10)
    seed: int = Field(default=0, ge=0)


@dataclass(frozen=True, eq=False)
class StateClassifier:
    """A multilayer perceptron from spliced frames to HMM state posteriors."""

    scale: Float32  # (input_dim,): normalizes a frame's first dimensions; the others are not used
    layers: tuple[Float32, ...]  # each (1 + inputs, outputs), with the bias in row 0
    log_priors: Float32  # (states,)

    def compute_log_posteriors(self, frames: Float32) -> Float32:
        """Return log P(state | context) for each of `frames`, (frames, states)."""
        num_frames = len(frames)
        normalized = frames[:, : len(self.scale)] * self.scale
        log_posteriors = np.empty((num_frames, len(self.log_priors)), np.float32)
        with serial_blas:
            for start in range(0, num_frames, BLOCK_FRAMES):
                frame_indices = np.arange(start, min(start + BLOCK_FRAMES, num_frames))
                context_indices = np.clip(frame_indices[:, None] + CONTEXT_OFFSETS, 0, num_frames - 1)
                inputs = normalized[context_indices].reshape(len(frame_indices), -1)
                logits = compute_activations(self.layers, inputs)[-1]
                log_posteriors[frame_indices] = compute_log_softmax(logits, axis=1)
        return log_posteriors

    def to_state_dict(self) -> StateDict:
        layers = {f"layer{index}": layer.astype(np.float16) for index, layer in enumerate(self.layers)}
        return {"scale": self.scale, "log_priors": self.log_priors, **layers}

    @classmethod
    def from_state_dict(cls, state_dict: StateDict) -> Self:
        num_layers = len(state_dict) - 2  # all entries except scale and log_priors
        layers = tuple(state_dict[f"layer{index}"].astype(np.float32) for index in range(num_layers))
        return cls(state_dict["scale"], layers, state_dict["log_priors"])


def compute_activations(layers: Sequence[Float32], inputs: Float32) -> list[Float32]:
    """Run the forward pass. Returns `inputs`, each hidden layer's ReLU output, and the logits."""
    activations = [inputs]
    for index, layer in enumerate(layers):
        output = activations[-1] @ layer[1:]
        output += layer[0]
        if index < len(layers) - 1:
            np.maximum(output, 0, out=output)
        activations.append(output)
    return activations


def compute_gradients(layers: Sequence[Float32], inputs: Float32, labels: Int32) -> list[Float32]:
    """Return the gradient of the mean cross-entropy with respect to each layer."""
    *layer_inputs, logits = compute_activations(layers, inputs)
    clipped_logits = np.maximum(logits, logits.max(axis=1, keepdims=True) - 30)  # avoids slow subnormals
    output_gradient = compute_softmax(clipped_logits, axis=1)
    output_gradient[np.arange(len(labels)), labels] -= 1
    output_gradient /= len(labels)
    gradients = [np.empty_like(layer) for layer in layers]
    for index in reversed(range(len(layers))):
        gradients[index][0] = output_gradient.sum(axis=0)
        np.matmul(layer_inputs[index].T, output_gradient, out=gradients[index][1:])
        if index > 0:
            output_gradient = output_gradient @ layers[index][1:].T
            output_gradient *= layer_inputs[index] > 0  # the ReLU's derivative
    return gradients


@dataclass(frozen=True, eq=False)
class _TrainingSet:
    """The normalized frames of all utterances, concatenated."""

    scale: Float32  # (input_dim,): the reciprocal of each dimension's RMS
    frames: NDArray[np.float16]  # (frames, input_dim)
    utterance_starts: Int64  # (utterances + 1,)
    labels: Int32  # (frames,)
    labeled_indices: Int64  # the frames whose label is not negative

    @classmethod
    def from_utterances(cls, utterances: Sequence[LabeledUtterance], input_dim: int) -> Self:
        utterance_starts = np.cumsum([0, *(len(frames) for frames, _ in utterances)])
        num_frames = utterance_starts[-1]
        sum_of_squares = np.zeros(input_dim)
        for frames, _ in utterances:
            sum_of_squares += np.square(frames[:, :input_dim], dtype=np.float64).sum(axis=0)
        scale = np.asarray((sum_of_squares / num_frames + 1e-10) ** -0.5, dtype=np.float32)
        all_frames = np.empty((num_frames, input_dim), np.float16)
        for (frames, _), (start, end) in zip(utterances, pairwise(utterance_starts), strict=True):
            all_frames[start:end] = frames[:, :input_dim] * scale
        labels = np.concatenate([states for _, states in utterances])
        return cls(scale, all_frames, utterance_starts, labels, np.flatnonzero(labels >= 0))

    def splice_frames(self, frame_indices: Int64) -> Float32:
        """Return each frame's context, (len(frame_indices), context, input_dim), from its own utterance."""
        next_utterance = np.searchsorted(self.utterance_starts, frame_indices, side="right")[:, None]
        first_frames = self.utterance_starts[next_utterance - 1]
        last_frames = self.utterance_starts[next_utterance] - 1
        context_indices = np.clip(frame_indices[:, None] + CONTEXT_OFFSETS, first_frames, last_frames)
        return np.asarray(self.frames[context_indices], dtype=np.float32)


def _initialize_layers(layer_sizes: Sequence[int], seed: int) -> list[Float32]:
    rng = np.random.default_rng(seed)
    return [
        rng.normal(0, (1 / fan_in) ** 0.5, (1 + fan_in, fan_out)).astype(np.float32)
        for fan_in, fan_out in pairwise(layer_sizes)
    ]


def train_classifier(
    utterances: Sequence[LabeledUtterance],
    num_states: int,
    num_ceps: int,
    config: ClassifierConfig,
    workers: Workers = ALL_CORES,
    progress: ProgressCallback = ignore_progress,
    checkpoint: Checkpoint = NO_CHECKPOINT,
) -> StateClassifier:
    """Train with Adam on (frames, states) pairs. The inputs are the `num_ceps` cepstra and their deltas.

    A frame with a negative state is used only as context. Each example's cepstra get a random offset with
    standard deviation `config.jitter`, which simulates a channel or a short utterance's mean normalization.
    """
    input_dim = min(2 * num_ceps, utterances[0][0].shape[1])
    data = _TrainingSet.from_utterances(utterances, input_dim)
    layer_sizes = [len(CONTEXT_OFFSETS) * input_dim, *[config.width] * config.layers, num_states]
    layers = _initialize_layers(layer_sizes, config.seed)
    moments = [np.zeros((2, layer.size), np.float32) for layer in layers]

    def compute_shard_gradients(step: int, shard_index: int) -> list[Float32]:
        rng = np.random.default_rng([config.seed, step, shard_index])
        frame_indices = rng.choice(data.labeled_indices, SHARD_FRAMES)
        inputs = data.splice_frames(frame_indices)
        inputs[..., :num_ceps] += config.jitter * rng.standard_normal((SHARD_FRAMES, 1, num_ceps), np.float32)
        return compute_gradients(layers, inputs.reshape(SHARD_FRAMES, -1), data.labels[frame_indices])

    # The state shares memory with `layers` and `moments`, so loading a checkpoint updates them in place.
    training_state: StateDict = {str(index): values for index, values in enumerate([*layers, *moments])}
    training_state["step"] = np.array(0)
    for name, values in (checkpoint.load_state() or {}).items():
        training_state[name][...] = values

    num_labeled = len(data.labeled_indices)
    num_steps = max(MIN_STEPS, round(config.epochs * num_labeled / (NUM_SHARDS * SHARD_FRAMES)))
    remaining_steps = range(int(training_state["step"]) + 1, num_steps + 1)
    with serial_blas:
        for step in track_progress(remaining_steps, progress, "Classifier", len(remaining_steps)):
            warmup_factor = step / (WARMUP_FRACTION * num_steps)
            decay_factor = 1.02 - step / num_steps
            learning_rate = PEAK_LEARNING_RATE * min(warmup_factor, decay_factor)
            gradients, *other_shards = workers.map(partial(compute_shard_gradients, step), range(NUM_SHARDS))
            for index, layer in enumerate(layers):
                gradient = gradients[index]
                for shard_gradients in other_shards:
                    gradient += shard_gradients[index]
                apply_adam_update(
                    layer.reshape(-1), gradient.reshape(-1), moments[index], step, learning_rate
                )
            if step % CHECKPOINT_STEPS == 0 or step == num_steps:
                checkpoint.save_state(training_state | {"step": np.array(step)})

    state_counts = np.bincount(data.labels[data.labeled_indices], minlength=num_states)
    priors = (state_counts + 1) / (num_labeled + num_states)
    classifier = StateClassifier(data.scale, tuple(layers), np.log(priors, dtype=np.float32))
    # Round the weights to float16, so that the result equals the model loaded from a file.
    return StateClassifier.from_state_dict(classifier.to_state_dict())
