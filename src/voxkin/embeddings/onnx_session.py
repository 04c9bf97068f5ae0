"""The onnxruntime session settings of every ONNX model."""

import os
from typing import Any


def create_session(content: bytes) -> Any:
    """Return a single-threaded `InferenceSession`: Voxkin's own thread pool provides the parallelism."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read at import time
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    options.log_severity_level = 4
    # A memory pattern is planned and kept for each input shape, and lengths seldom repeat.
    options.enable_mem_pattern = False
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
