"""The trainable form of `ResNet`, in PyTorch."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from voxkin.models.resnet import (
    KERNEL_SIZE,
    MIN_POOLED_VARIANCE,
    STEM_KERNEL_SIZE,
    ResNet,
    ResNetConfig,
)

INITIAL_BRANCH_SCALE = 0.3  # residual blocks start close to the identity


class _Convolution(nn.Module):
    """A convolution with batch normalization. Its weight is a matrix, as the Muon optimizer requires."""

    def __init__(self, input_channels: int, channels: int, kernel_size: int, stride: int = 1) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.stride = stride
        self.linear = nn.Linear(kernel_size**2 * input_channels, channels, bias=False)
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, inputs: Tensor) -> Tensor:
        kernels = self.linear.weight.view(self.linear.out_features, self.kernel_size, self.kernel_size, -1)
        outputs = conv2d(inputs, kernels.permute(0, 3, 1, 2), None, self.stride, self.kernel_size // 2)
        return torch.as_tensor(self.norm(outputs))

    def fold_batch_norm(self) -> tuple[Tensor, Tensor]:
        """Return the weight, (inputs, channels), and the bias of the equivalent convolution."""
        scale, offset = _get_affine_map(self.norm)
        return self.linear.weight.T * scale, offset


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = _Convolution(channels, channels, KERNEL_SIZE)
        self.second = _Convolution(channels, channels, KERNEL_SIZE)
        nn.init.constant_(self.second.norm.weight, INITIAL_BRANCH_SCALE)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.relu(inputs + self.second(self.first(inputs).relu()))


class _Stage(nn.Module):
    def __init__(self, input_channels: int, channels: int, band_count: int, block_count: int) -> None:
        super().__init__()
        kernel_size = STEM_KERNEL_SIZE if input_channels == 1 else KERNEL_SIZE
        self.downsampling = _Convolution(input_channels, channels, kernel_size, stride=2)
        self.band_bias = nn.Parameter(torch.zeros(1, channels, 1, band_count))
        self.blocks = nn.Sequential(*(_ResidualBlock(channels) for _ in range(block_count)))

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.downsampling(inputs)
        return torch.as_tensor(self.blocks(torch.relu(hidden + self.band_bias.to(hidden.dtype))))


class TrainableResNet(nn.Module):
    """Maps the output of `normalize_log_energies`, (batch, frames, bands), to (batch, embedding_dim)."""

    def __init__(self, config: ResNetConfig, band_count: int) -> None:
        super().__init__()
        self.stages = nn.Sequential()
        input_channels = 1
        for index in range(config.num_stages):
            channels = config.num_channels * 2**index
            band_count = math.ceil(band_count / 2)
            # The first stage has the most positions, so a block costs the most time there.
            block_count = config.num_blocks if index else config.num_blocks // 2
            self.stages.append(_Stage(input_channels, channels, band_count, block_count))
            input_channels = channels
        frame_dim = input_channels * band_count
        self.attention = nn.Linear(frame_dim, input_channels)
        self.attention_output = nn.Linear(input_channels, frame_dim)
        self.pooled_norm = nn.BatchNorm1d(2 * frame_dim)
        self.embedding = nn.Linear(2 * frame_dim, config.embedding_dim, bias=False)
        self.embedding_norm = nn.BatchNorm1d(config.embedding_dim)
        self.embedding_norm.requires_grad_(False)

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=inputs.is_cuda):
            hidden = self.stages(inputs[:, None].contiguous(memory_format=torch.channels_last))
            hidden = hidden.permute(0, 2, 3, 1).flatten(2)  # (batch, frames, bands × channels)
            weights = self.attention_output(self.attention(hidden).tanh()).softmax(1)
        weighted = weights.float() * hidden
        mean = weighted.sum(1)
        variance = (weighted * hidden).sum(1) - mean.square()
        pooled = torch.cat([mean, variance.clamp(min=MIN_POOLED_VARIANCE).sqrt()], 1)
        return torch.as_tensor(self.embedding_norm(self.embedding(self.pooled_norm(pooled))))

    @torch.no_grad()
    def export_network(self, output_layer: nn.Linear | None = None) -> ResNet:
        """Return the NumPy network, followed by any `output_layer`, and rounded as a model file stores it."""
        layers = {}
        for stage_index, stage in enumerate(self.stages):
            assert isinstance(stage, _Stage)
            weight, bias = stage.downsampling.fold_batch_norm()
            layers[f"stage{stage_index}"] = weight, bias + stage.band_bias[0, :, 0].T
            for block_index, block in enumerate(stage.blocks):
                assert isinstance(block, _ResidualBlock)
                layers[f"stage{stage_index}/block{block_index}"] = block.first.fold_batch_norm()
                layers[f"stage{stage_index}/block{block_index}/second"] = block.second.fold_batch_norm()
        layers["attention"] = self.attention.weight.T, self.attention.bias
        layers["attention/second"] = self.attention_output.weight.T, self.attention_output.bias

        input_scale, input_offset = _get_affine_map(self.pooled_norm)
        output_scale, output_offset = _get_affine_map(self.embedding_norm)
        weight = self.embedding.weight.T * output_scale
        bias = input_offset @ weight + output_offset
        weight = input_scale[:, None] * weight
        if output_layer:
            weight = weight @ output_layer.weight.T
            bias = output_layer(bias)
        layers["embedding"] = weight, bias

        state = {}
        for name, (weight, bias) in layers.items():
            state[f"{name}/weight"] = weight.detach().half().contiguous().cpu().numpy()
            state[f"{name}/bias"] = bias.detach().half().contiguous().cpu().numpy()
        return ResNet.from_state_dict(state)


def _get_affine_map(norm: nn.BatchNorm1d | nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """Return the scale and the offset that `norm` applies in evaluation mode."""
    assert norm.running_mean is not None
    assert norm.running_var is not None
    scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    return scale, norm.bias - scale * norm.running_mean
