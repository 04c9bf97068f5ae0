"""The trainable form of `PhoneNetwork`, in PyTorch."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, dropout, pad

from voxkin.models.phone_network import DILATIONS, STEM_LAYERS, SUBSAMPLING_FACTOR, PhoneNetwork

STEM_CHANNELS = (24, 40)


class _NormalizedLinear(nn.Module):
    """A linear layer with batch normalization, over the last axis."""

    def __init__(self, input_dim: int, output_dim: int) -> None:
        super().__init__()
        self.linear = nn.Linear(input_dim, output_dim, bias=False)
        self.norm = nn.BatchNorm1d(output_dim)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.normalize_outputs(self.linear(inputs))

    def normalize_outputs(self, outputs: Tensor) -> Tensor:
        return torch.as_tensor(self.norm(outputs.flatten(0, -2))).view(outputs.shape)

    def fold_batch_norm(self) -> tuple[Tensor, Tensor]:
        """Return the weight, (inputs, outputs), and the bias of the equivalent linear layer."""
        assert self.norm.running_mean is not None
        assert self.norm.running_var is not None
        scale = self.norm.weight * torch.rsqrt(self.norm.running_var + self.norm.eps)
        return self.linear.weight.T * scale, self.norm.bias - scale * self.norm.running_mean


class TrainablePhoneNetwork(nn.Module):
    """Maps the result of `normalize_energies`, (batch, frames, bands), to logits, (batch, frames, states)."""

    def __init__(
        self, band_count: int, hidden_dim: int, state_count: int, dropout_probability: float
    ) -> None:
        super().__init__()
        self.dropout_probability = dropout_probability
        layers: dict[str, nn.Module] = {}
        channels = 1
        for index, (kernel_size, stride) in enumerate(STEM_LAYERS):
            layers[f"stem{index}"] = _NormalizedLinear(
                math.prod(kernel_size) * channels, STEM_CHANNELS[index]
            )
            channels = STEM_CHANNELS[index]
            band_count = math.ceil(band_count / stride[1])
        layers["projection"] = _NormalizedLinear(band_count * channels, hidden_dim)
        for index in range(len(DILATIONS)):
            layers[f"block{index}"] = _NormalizedLinear(3 * hidden_dim, hidden_dim)
            layers[f"block{index}/second"] = nn.Linear(hidden_dim, hidden_dim)
        layers["output"] = nn.Linear(hidden_dim, SUBSAMPLING_FACTOR * state_count)
        self.layers = nn.ModuleDict(layers)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = inputs[..., None]  # (batch, frames, bands, channels)
        for index, (kernel_size, stride) in enumerate(STEM_LAYERS):
            layer = self.layers[f"stem{index}"]
            assert isinstance(layer, _NormalizedLinear)
            kernels = layer.linear.weight.view(STEM_CHANNELS[index], *kernel_size, -1).permute(0, 3, 1, 2)
            padding = [size // 2 for size in kernel_size]
            outputs = conv2d(hidden.permute(0, 3, 1, 2), kernels, None, stride, padding)
            hidden = layer.normalize_outputs(outputs.permute(0, 2, 3, 1)).relu()
        hidden = self.layers["projection"](hidden.flatten(2))
        for index, dilation in enumerate(DILATIONS):
            padded = pad(hidden, (0, 0, dilation, dilation))
            context = torch.cat([padded[:, : -2 * dilation], hidden, padded[:, 2 * dilation :]], 2)
            branch = self.layers[f"block{index}"](context).relu()
            branch = dropout(branch, self.dropout_probability, self.training)
            hidden = hidden + self.layers[f"block{index}/second"](branch)
        logits: Tensor = self.layers["output"](hidden)
        return logits.view(len(inputs), SUBSAMPLING_FACTOR * hidden.shape[1], -1)[:, : inputs.shape[1]]

    @torch.no_grad()
    def export_network(self, log_priors: Tensor) -> PhoneNetwork:
        """Return the NumPy network, rounded as its file stores it."""
        tensors = {"log_priors": log_priors}
        for name, layer in self.layers.items():
            if isinstance(layer, _NormalizedLinear):
                weight, bias = layer.fold_batch_norm()
            else:
                assert isinstance(layer, nn.Linear)
                weight, bias = layer.weight.T, layer.bias
            tensors |= {f"{name}/weight": weight, f"{name}/bias": bias}
        state = {name: values.detach().half().contiguous().cpu().numpy() for name, values in tensors.items()}
        return PhoneNetwork.from_state_dict(state)
