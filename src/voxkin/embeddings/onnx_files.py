"""Reading an ONNX export whose weights may be in separate files, as external data."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx.checker import MAXIMUM_PROTOBUF, ValidationError
from onnx.external_data_helper import ExternalDataInfo, load_external_data_for_model, uses_external_data

from voxkin.errors import InputError


def read_onnx_file(path: Path) -> bytes:
    """Return a self-contained serialization of the model at `path`."""
    content = path.read_bytes()
    file_names = list_external_files(content)
    if not file_names:
        return content
    model = onnx.load_from_string(content)
    try:
        total_bytes = sum((path.parent / name).stat().st_size for name in file_names)
        if total_bytes + len(content) >= MAXIMUM_PROTOBUF:
            raise InputError(
                f"{path}: its weights exceed 2 GB, the limit of an embedder. Use a smaller model."
            )
        load_external_data_for_model(model, str(path.parent))
    except InputError:
        raise
    except (OSError, ValueError, ValidationError):
        raise InputError(
            f"{path}: its weights are in {', '.join(file_names[:3])}, which is missing, truncated, a link or "
            "outside the model's directory. Copy the export's data files next to it."
        ) from None
    return bytes(model.SerializeToString())


def list_external_files(content: bytes) -> list[str]:
    """Return the data files that the model `content` refers to, relative to its directory."""
    try:
        graph = onnx.load_from_string(content).graph
    except DecodeError:  # reported when the model is run
        return []
    tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
    return sorted({ExternalDataInfo(tensor).location for tensor in tensors if uses_external_data(tensor)})
