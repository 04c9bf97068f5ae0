"""Running and editing ONNX graphs: the parts that the embedder and its optimization passes share."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper

from voxkin.arrays import Float32
from voxkin.embeddings.onnx_session import create_session


class GraphEditor:
    """An index of `model`, and a new list of nodes that `build_model` puts in place of the old one.

    `prefix` starts the name of each new tensor, so it must differ between passes.
    """

    def __init__(self, model: onnx.ModelProto, prefix: str) -> None:
        self.model = model
        self.new_nodes: list[onnx.NodeProto] = []
        self.output_names = {output.name for output in model.graph.output}
        self.producers = {name: node for node in model.graph.node for name in node.output}
        self.consumers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._new_constants: list[onnx.TensorProto] = []
        self._prefix = prefix
        for node in model.graph.node:
            for name in node.input:
                self.consumers[name].append(node)
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self._constants[node.output[0]] = node.attribute[0].t
            elif node.op_type == "Identity" and node.input[0] in self._constants:
                self._constants[node.output[0]] = self._constants[node.input[0]]

    def has_constant_parameters(self, node: onnx.NodeProto) -> bool:
        """Whether every input of `node` but the first is a constant."""
        return all(name in self._constants for name in node.input[1:])

    def get_constant(self, name: str) -> NDArray[Any]:
        return numpy_helper.to_array(self._constants[name])

    def get_sole_consumer(self, name: str) -> onnx.NodeProto | None:
        """Return the one node that reads the values of the tensor `name`, if nothing else reads them."""
        consumers = [node for node in self.consumers[name] if node.op_type != "Shape"]
        return consumers[0] if len(consumers) == 1 and name not in self.output_names else None

    def add_constant(self, values: ArrayLike, dtype: type = np.float32) -> str:
        name = f"{self._prefix}/constant{len(self._new_constants)}"
        self._new_constants.append(numpy_helper.from_array(np.asarray(values).astype(dtype), name))
        return name

    def add_node(self, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Append a node, and return the name of its output."""
        output = output or f"{self._prefix}/{op_type}{len(self.new_nodes)}"
        self.new_nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def build_model(self) -> onnx.ModelProto:
        """Return a model of `new_nodes`, without the nodes and weights that no output depends on."""
        graph = self.model.graph
        required_names = set(self.output_names)
        nodes = []
        for node in reversed(self.new_nodes):
            if required_names.intersection(node.output):
                required_names.update(node.input)
                nodes.append(node)
        constants = [
            item for item in (*graph.initializer, *self._new_constants) if item.name in required_names
        ]
        inputs = [item for item in graph.input if item.name not in self._constants]
        opsets = {"com.microsoft": 1} | {item.domain: item.version for item in self.model.opset_import}
        model = helper.make_model(
            helper.make_graph(nodes[::-1], graph.name, inputs, graph.output, constants),
            opset_imports=[helper.make_opsetid(*item) for item in opsets.items()],
            ir_version=max(self.model.ir_version, 4),  # before version 4, each weight is also an input
            functions=self.model.functions,
        )
        model.metadata_props.extend(self.model.metadata_props)
        return model


def get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def trace_tensors(
    model: onnx.ModelProto, names: Sequence[str], inputs: Iterable[Float32]
) -> Iterator[dict[str, NDArray[Any]]]:
    """Run `model` on each of `inputs`, and yield the intermediate tensors `names`."""
    traced_model = onnx.ModelProto()
    traced_model.CopyFrom(model)
    del traced_model.graph.output[:]
    traced_model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = create_session(traced_model.SerializeToString())
    for values in inputs:
        yield dict(zip(names, session.run(None, {session.get_inputs()[0].name: values}), strict=True))
