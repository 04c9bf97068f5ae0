"""A graph rewrite for segment pooling, which averages each segment of frames and repeats the average.

Exports spell it as about 25 nodes, and apply the following pointwise layers to every repeated frame. The
rewrite pools and repeats with one matrix product each, and applies those layers once per segment.
"""

from collections.abc import Sequence

import numpy as np
import onnx

from voxkin.arrays import Float32
from voxkin.embeddings.onnx_graph import GraphEditor, get_attributes, trace_tensors

REPEAT_OP_TYPES = ("Unsqueeze", "Expand", "Reshape", "Slice")


def rewrite_segment_pooling(model: onnx.ModelProto, inputs: Sequence[Float32]) -> onnx.ModelProto:
    """Return the rewritten model, or `model` if it has no segment pooling. The caller checks the result.

    `inputs` are examples of different lengths. They show which layers have the same number of frames.
    """
    editor = GraphEditor(model, "pooling")
    matches = {}  # by the output of the last pointwise node
    for node in model.graph.node:
        if repeated_name := _match_segment_pooling(editor, node):
            pointwise_nodes = _find_pointwise_nodes(editor, repeated_name)
            last_name = pointwise_nodes[-1].output[0] if pointwise_nodes else repeated_name
            matches[last_name] = (node, repeated_name, pointwise_nodes)
    if not matches:
        return model
    source_names = list(dict.fromkeys(pool.input[0] for pool, _, _ in matches.values()))
    traces = trace_tensors(model, source_names, inputs)
    frame_counts = np.array([[values.shape[-1] for values in trace.values()] for trace in traces])

    matrices = {}
    for node in model.graph.node:
        if node.output[0] not in matches:
            editor.new_nodes.append(node)
            continue
        pool, replaced_name, pointwise_nodes = matches[node.output[0]]
        [segment_frames] = get_attributes(pool)["kernel_shape"]
        key = (segment_frames, *frame_counts[:, source_names.index(pool.input[0])])
        if key not in matrices:
            matrices[key] = _add_segment_matrices(editor, pool.input[0], segment_frames)
        pooling_matrix, repeat_matrix = matrices[key]
        segments = editor.add_node("MatMul", pool.input[0], pooling_matrix)
        for pointwise in pointwise_nodes:
            operands = [segments if name == replaced_name else name for name in pointwise.input]
            segments = editor.add_node(pointwise.op_type, *operands, **get_attributes(pointwise))
            replaced_name = pointwise.output[0]
        editor.add_node("MatMul", segments, repeat_matrix, output=node.output[0])
    return editor.build_model()


def _match_segment_pooling(editor: GraphEditor, node: onnx.NodeProto) -> str | None:
    """If `node` starts a segment pooling, return the name of the repeated averages."""
    if node.op_type != "AveragePool":
        return None
    attributes = get_attributes(node)
    kernel_shape = attributes["kernel_shape"]
    if len(kernel_shape) != 1 or attributes.get("strides") != kernel_shape:
        return None
    name: str = node.output[0]
    for op_type in REPEAT_OP_TYPES:
        consumer = editor.get_sole_consumer(name)
        if consumer is None or consumer.op_type != op_type:
            return None
        name = consumer.output[0]
    return name


def _find_pointwise_nodes(editor: GraphEditor, name: str) -> list[onnx.NodeProto]:
    """Return the chain of nodes after the tensor `name` that apply the same function to every frame."""
    nodes = []
    while (node := editor.get_sole_consumer(name)) and _is_pointwise(editor, node, name):
        nodes.append(node)
        name = node.output[0]
    return nodes


def _is_pointwise(editor: GraphEditor, node: onnx.NodeProto, input_name: str) -> bool:
    if node.op_type == "Conv":
        attributes = get_attributes(node)
        has_unit_kernel = attributes.get("kernel_shape") == [1] and attributes.get("strides", [1]) == [1]
        return has_unit_kernel and not any(attributes.get("pads", ()))
    if node.op_type == "Add":  # of a mean over all frames
        operands = [editor.producers.get(name) for name in node.input if name != input_name]
        return all(operand and operand.op_type == "ReduceMean" for operand in operands)
    return node.op_type in ("Relu", "Sigmoid", "BatchNormalization")


def _add_segment_matrices(editor: GraphEditor, source_name: str, segment_frames: int) -> tuple[str, str]:
    """Add the matrices that average, (frames, segments), and repeat, (segments, frames)."""
    add_node = editor.add_node
    zero, one, last_axis, step = (editor.add_constant(value, np.int64) for value in (0, 1, 2, segment_frames))
    frame_count = add_node("Gather", add_node("Shape", source_name), last_axis)
    frame_segments = add_node("Div", add_node("Range", zero, frame_count, one), step)
    segment_indices = add_node("Div", add_node("Range", zero, frame_count, step), step)
    segment_column = add_node("Reshape", segment_indices, editor.add_constant([-1, 1], np.int64))
    is_member = add_node("Equal", segment_column, frame_segments)
    repeat_matrix = add_node("Cast", is_member, to=onnx.TensorProto.FLOAT)
    pooling_matrix = add_node("LpNormalization", add_node("Transpose", repeat_matrix), axis=0, p=1)
    return pooling_matrix, repeat_matrix
