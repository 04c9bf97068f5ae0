"""Static 8-bit quantization of the convolutions in an ONNX graph.

Activations stay 8-bit and channels-last from one convolution to the next, through batch normalization,
concatenation and residual sums. Any other node gets its usual float input. onnxruntime's own quantizer has
one scale for each activation tensor. Here each channel has its own, which is folded into the weights.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from voxkin.arrays import Float32, Float64
from voxkin.embeddings.onnx_graph import GraphEditor, get_attributes
from voxkin.embeddings.onnx_statistics import collect_statistics
from voxkin.embeddings.weight_rounding import round_weights

MAX_WEIGHT = 64  # without VNNI, x86 adds pairs of products in 16 bits, so larger weights would saturate
SIGNED_ZERO_POINT = 128
RANGE_HEADROOM = 1.1  # for activations beyond those of the calibration inputs
RANGE_SMOOTHING = 0.75  # a channel's range is moved this far, on a log scale, toward its tensor's range
QUANTIZED_OP_TYPES = ("Conv", "BatchNormalization", "Add", "Concat")


class _Quantized(NamedTuple):
    """A channels-last uint8 tensor that stands for `scales * (values - zero_points)`."""

    name: str
    scales: Float64  # (channels,)
    zero_points: Float64  # (channels,): they differ only after a concatenation


def quantize_model(model: onnx.ModelProto, inputs: Sequence[Float32]) -> onnx.ModelProto:
    """Return `model` quantized for the calibration `inputs`, or `model` itself if it has no convolutions."""
    if sum(node.op_type == "Conv" for node in model.graph.node) < 2:
        return model
    quantizer = _Quantizer(model, inputs)
    for node in model.graph.node:
        quantizer.convert_node(node)
    return quantizer.editor.build_model()


class _Quantizer:
    def __init__(self, model: onnx.ModelProto, inputs: Sequence[Float32]) -> None:
        self.editor = GraphEditor(model, "int8")
        self._quantized: dict[str, _Quantized] = {}  # by the name of the float tensor
        self._replaced_names: set[str] = set()
        nodes = [node for node in model.graph.node if node.op_type in QUANTIZED_OP_TYPES]
        # The first convolution takes little time, and rounding the features would add much of the error.
        self._first_convolution_output = next(node.output[0] for node in nodes if node.op_type == "Conv")
        names = {name for node in nodes for name in self._get_operands(node)}
        names |= {self._get_result_name(node) for node in nodes}
        convolutions = [node for node in nodes if self._is_dense_convolution(node)]
        self._statistics, self._patch_statistics = collect_statistics(
            model, sorted(names), convolutions, inputs
        )

    def convert_node(self, node: onnx.NodeProto) -> None:
        if node.output[0] in self._replaced_names:  # a ReLU, which saturation at zero has applied
            return
        if not self._is_quantizable(node):
            self.editor.new_nodes.append(node)
            return
        name = self._get_result_name(node)
        converters = {
            "Conv": self._convert_convolution,
            "BatchNormalization": self._convert_batch_norm,
            "Add": self._convert_sum,
            "Concat": self._convert_concatenation,
        }
        self._replaced_names.add(name)
        self._quantized[name] = converters[node.op_type](node, name)
        if node.op_type != "Concat" and not self._has_channel_scales(name):
            self._add_dequantization(name)  # `build_model` drops it unless a float node reads it

    def _get_operands(self, node: onnx.NodeProto) -> Sequence[str]:
        return list(node.input if node.op_type in ("Add", "Concat") else node.input[:1])

    def _get_result_name(self, node: onnx.NodeProto) -> str:
        """Return the output of `node` or, if only a ReLU reads that, the output of the ReLU."""
        name: str = node.output[0]
        consumer_types = [consumer.op_type for consumer in self.editor.consumers[name]]
        if node.op_type != "Concat" and consumer_types == ["Relu"] and name not in self.editor.output_names:
            name = self.editor.consumers[name][0].output[0]
        return name

    def _is_quantizable(self, node: onnx.NodeProto) -> bool:
        operands = self._get_operands(node)
        if node.op_type not in QUANTIZED_OP_TYPES or any(name not in self._statistics for name in operands):
            return False
        if node.op_type == "Conv":
            return self._is_dense_convolution(node) and node.output[0] != self._first_convolution_output
        if node.op_type == "BatchNormalization":
            return operands[0] in self._replaced_names and self.editor.has_constant_parameters(node)
        if node.op_type == "Add":
            has_one_shape = len({self._statistics[name].shape for name in operands}) == 1
            return has_one_shape and self._replaced_names.issuperset(operands)
        is_channel_axis = get_attributes(node)["axis"] == 1
        return is_channel_axis and operands[0] in self._replaced_names and self._feeds_batch_norm(node)

    def _is_dense_convolution(self, node: onnx.NodeProto) -> bool:
        if node.op_type != "Conv" or not self.editor.has_constant_parameters(node):
            return False
        attributes = get_attributes(node)
        return attributes.get("group", 1) == 1 and "kernel_shape" in attributes

    def _feeds_batch_norm(self, node: onnx.NodeProto) -> bool:
        """Whether only batch normalization, which accepts mixed zero points, reads this concatenation."""
        name = node.output[0]
        return name not in self.editor.output_names and all(
            (consumer.op_type == "BatchNormalization" and self.editor.has_constant_parameters(consumer))
            or (
                consumer.op_type == "Concat"
                and consumer.input[0] == name
                and self._feeds_batch_norm(consumer)
            )
            for consumer in self.editor.consumers[name]
        )

    def _has_channel_scales(self, name: str) -> bool:
        """Whether only convolutions write and read the tensor `name`. Other nodes take one scale."""
        producer = self.editor.producers[name]
        if producer.op_type == "Relu":
            producer = self.editor.producers[producer.input[0]]
        nodes = [producer, *self.editor.consumers[name]]
        has_float_reader = name in self.editor.output_names or not all(map(self._is_quantizable, nodes))
        return not has_float_reader and all(node.op_type != "Add" for node in nodes)

    def _choose_encoding(self, name: str) -> tuple[Float64, Float64]:
        """Return the scales and zero points of the float tensor `name`."""
        statistics = self._statistics[name]
        max_peak = statistics.peaks.max() + 1e-12
        ranges = np.full(len(statistics.peaks), max_peak)
        if name in self._replaced_names and self._has_channel_scales(name):
            # A channel that the calibration inputs leave inactive may be active for other speech.
            peaks = np.maximum(statistics.peaks, np.median(statistics.peaks) + 1e-3 * max_peak)
            ranges = peaks ** (1 - RANGE_SMOOTHING) * max_peak**RANGE_SMOOTHING
        zero_point = SIGNED_ZERO_POINT if statistics.is_signed else 0
        return RANGE_HEADROOM * ranges / (255 - zero_point), np.full(len(ranges), zero_point, float)

    def _get_quantized(self, name: str) -> _Quantized:
        if name not in self._quantized:
            scales, zero_points = self._choose_encoding(name)
            rank = len(self._statistics[name].shape)
            values = self.editor.add_node(
                "QuantizeLinear", name, *self._add_encoding(scales[0], zero_points[0])
            )
            channels_last = self.editor.add_node("Transpose", values, perm=[0, *range(2, rank), 1])
            self._quantized[name] = _Quantized(channels_last, scales, zero_points)
        return self._quantized[name]

    def _add_encoding(self, scale: float, zero_point: float) -> tuple[str, str]:
        return self.editor.add_constant(scale), self.editor.add_constant(zero_point, np.uint8)

    def _add_dequantization(self, name: str) -> None:
        editor = self.editor
        tensor = self._quantized[name]
        rank = len(self._statistics[name].shape)
        channels_first = editor.add_node("Transpose", tensor.name, perm=[0, rank - 1, *range(1, rank - 1)])
        encoding = self._add_encoding(tensor.scales[0], tensor.zero_points[0])
        editor.add_node("DequantizeLinear", channels_first, *encoding, output=name)

    def _convert_convolution(self, node: onnx.NodeProto, name: str) -> _Quantized:
        source = self._get_quantized(node.input[0])
        weights = self.editor.get_constant(node.input[1]).astype(float)
        biases = self.editor.get_constant(node.input[2]) if len(node.input) > 2 else np.zeros(len(weights))
        input_scales = np.repeat(source.scales, weights[0, 0].size)
        rows = weights.reshape(len(weights), -1) * input_scales
        weight_scales = _compute_weight_scales(np.abs(rows).max(axis=1), biases)
        rows /= weight_scales[:, None]
        mean, covariance = self._patch_statistics.pop(node.output[0]).compute_moments()
        integer_rows = round_weights(rows, covariance / np.outer(input_scales, input_scales), MAX_WEIGHT)
        # Activations after a ReLU have a positive mean, so the rounding errors would shift each output.
        mean_errors = (rows - integer_rows) @ (mean / input_scales)
        return self._add_convolution(
            (source.name, *self._add_encoding(1, source.zero_points[0])),
            integer_rows.reshape(weights.shape),
            weight_scales,
            biases / weight_scales + mean_errors,
            name,
            get_attributes(node),
        )

    def _convert_batch_norm(self, node: onnx.NodeProto, name: str) -> _Quantized:
        """Express the normalization as a depthwise convolution with a kernel of one."""
        source = self._quantized[node.input[0]]
        gains, offsets, means, variances = (self.editor.get_constant(item) for item in node.input[1:])
        gains = gains / np.sqrt(variances.astype(float) + get_attributes(node).get("epsilon", 1e-5))
        weights = gains * source.scales
        biases = offsets - gains * means - weights * source.zero_points
        weight_scales = _compute_weight_scales(np.abs(weights), biases)
        rank = len(self._statistics[name].shape)
        return self._add_convolution(
            (source.name, *self._add_encoding(1, 0)),
            np.round(weights / weight_scales).reshape(-1, *[1] * (rank - 1)),
            weight_scales,
            biases / weight_scales,
            name,
            {"group": len(weights)},
        )

    def _add_convolution(
        self,
        source_inputs: Sequence[str],
        integer_weights: Float64,
        weight_scales: Float64,
        scaled_biases: Float64,
        name: str,
        attributes: dict[str, Any],
    ) -> _Quantized:
        editor = self.editor
        scales, zero_points = self._choose_encoding(name)
        values = editor.add_node(
            "QLinearConv",
            *source_inputs,
            editor.add_constant(integer_weights, np.int8),
            editor.add_constant(weight_scales / scales),
            editor.add_constant(0, np.int8),
            *self._add_encoding(1, zero_points[0]),
            editor.add_constant(np.round(scaled_biases), np.int32),
            domain="com.microsoft",
            channels_last=1,
            **attributes,
        )
        return _Quantized(values, scales, zero_points)

    def _convert_sum(self, node: onnx.NodeProto, name: str) -> _Quantized:
        inputs = []
        for operand in (self._quantized[item] for item in node.input):
            inputs += [operand.name, *self._add_encoding(operand.scales[0], operand.zero_points[0])]
        scales, zero_points = self._choose_encoding(name)
        inputs += self._add_encoding(scales[0], zero_points[0])
        return _Quantized(
            self.editor.add_node("QLinearAdd", *inputs, domain="com.microsoft"), scales, zero_points
        )

    def _convert_concatenation(self, node: onnx.NodeProto, name: str) -> _Quantized:
        names, scales, zero_points = zip(*(self._get_quantized(item) for item in node.input), strict=True)
        values = self.editor.add_node("Concat", *names, axis=len(self._statistics[name].shape) - 1)
        return _Quantized(values, np.concatenate(scales), np.concatenate(zero_points))


def _compute_weight_scales(peak_weights: Float64, biases: Float64) -> Float64:
    """Return each output channel's weight step. It is large enough for the bias to fit in an int32."""
    return np.asarray(np.maximum(peak_weights / MAX_WEIGHT, np.abs(biases) / 2**24) + 1e-20)
