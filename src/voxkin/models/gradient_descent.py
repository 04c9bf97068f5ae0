"""What the neural networks share in training: the loop, its schedule and checkpoints, and the loss."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from voxkin.arrays import StateDict, add_key_prefix, split_by_prefix
from voxkin.cache.checkpoints import Checkpoint
from voxkin.models.muon import Muon
from voxkin.progress import ProgressCallback, track_progress

PEAK_LEARNING_RATE = 6e-3
# Fractions of the total number of steps.
WARMUP_FRACTION = 0.04
DECAY_FRACTION = 0.7
MARGIN_WARMUP_FRACTION = 0.3
CHECKPOINT_STEPS = 100
# Additive-margin softmax.
MARGIN = 0.2
LOGIT_SCALE = 30


def minimize_loss(
    compute_loss: Callable[[int], Tensor],
    network: nn.Module,
    class_weights: Sequence[nn.Parameter],
    *,
    step_count: int,
    weight_decay: float,
    progress: ProgressCallback,
    checkpoint: Checkpoint,
) -> None:
    """Train `network` and `class_weights` in place, resuming from `checkpoint` if it has a state.

    `compute_loss(step)` is called with 1 to `step_count`. For a resumed run to equal an uninterrupted one,
    its random draws must depend on `step` alone.
    """
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in parameters if parameter.ndim == 2]
    others = [parameter for parameter in parameters if parameter.ndim != 2]
    optimizers = [
        Muon(matrices, PEAK_LEARNING_RATE, weight_decay),
        torch.optim.AdamW([*class_weights, *others], weight_decay=0.05, fused=True),
    ]
    tensors = {f"class_weights{index}": weights.detach() for index, weights in enumerate(class_weights)}
    tensors |= network.state_dict()

    saved_state = checkpoint.load_state()
    completed_steps = _restore_state(saved_state, tensors, optimizers) if saved_state else 0
    remaining_steps = range(completed_steps + 1, step_count + 1)
    for step in track_progress(remaining_steps, progress, "Network", len(remaining_steps)):
        torch.autograd.backward(compute_loss(step))
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = _compute_learning_rate(step / step_count)
            optimizer.step()
            optimizer.zero_grad()
        if step % CHECKPOINT_STEPS == 0 or step == step_count:
            checkpoint.save_state(_collect_state(step, tensors, optimizers))


def compute_margin(completed_fraction: float) -> float:
    """Return the additive margin, which starts at 0 so that early training is stable."""
    return MARGIN * min(completed_fraction / MARGIN_WARMUP_FRACTION, 1)


def compute_margin_softmax_loss(
    embeddings: Tensor, class_weights: Tensor, labels: Tensor, margin: float
) -> Tensor:
    """Return the additive-margin softmax loss of `embeddings`, (batch, dim), for (classes, dim) weights."""
    cosines = normalize(embeddings) @ normalize(class_weights).T
    cosines = cosines.scatter_add(1, labels[:, None], torch.full_like(cosines[:, :1], -margin))
    return cross_entropy(LOGIT_SCALE * cosines, labels)


def _compute_learning_rate(completed_fraction: float) -> float:
    """A linear warmup, a plateau, then a linear decay to 1 % of the peak."""
    warmup_factor = completed_fraction / WARMUP_FRACTION
    decay_factor = (1 - completed_fraction) / DECAY_FRACTION + 0.01
    return PEAK_LEARNING_RATE * min(warmup_factor, 1, decay_factor)


def _collect_state(
    completed_steps: int, tensors: dict[str, Tensor], optimizers: Sequence[torch.optim.Optimizer]
) -> StateDict:
    state = add_key_prefix("tensors", _to_numpy(tensors | {"steps": torch.tensor([completed_steps])}))
    for optimizer_index, optimizer in enumerate(optimizers):
        for parameter_index, moments in optimizer.state_dict()["state"].items():
            state |= add_key_prefix(f"{optimizer_index}/{parameter_index}", _to_numpy(moments))
    return state


def _restore_state(
    state: StateDict, tensors: dict[str, Tensor], optimizers: Sequence[torch.optim.Optimizer]
) -> int:
    """Restore `tensors` and `optimizers` in place, and return the number of completed steps."""
    saved_tensors: Any = {name: torch.tensor(values) for name, values in state.items()}
    groups: Any = split_by_prefix(saved_tensors)
    for name, tensor in tensors.items():
        tensor.copy_(groups["tensors"][name].reshape(tensor.shape))
    for optimizer_index, optimizer in enumerate(optimizers):
        parameter_states = split_by_prefix(groups[str(optimizer_index)])
        optimizer_state = {int(index): moments for index, moments in parameter_states.items()}
        optimizer.load_state_dict({**optimizer.state_dict(), "state": optimizer_state})
    return int(groups["tensors"]["steps"])


def _to_numpy(tensors: dict[str, Tensor]) -> StateDict:
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
