"""Pretrained ONNX embedders: WeSpeaker and 3D-Speaker exports, and models that take a waveform."""

import hashlib
from collections.abc import Sequence
from functools import cache, cached_property
from importlib.util import find_spec
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from voxkin.arrays import Float32, StateDict, array_to_text, text_to_array
from voxkin.embeddings.hub import find_embedder_file
from voxkin.embeddings.onnx_session import create_session
from voxkin.errors import InputError
from voxkin.frontend.features import FeatureConfig, WaveformConfig
from voxkin.frontend.mfcc import FULL_SCALE, MfccSettings

Family: TypeAlias = Literal["auto", "wespeaker", "3d-speaker", "waveform"]

KALDI_ENERGY_FLOOR = float(np.finfo(np.float32).eps)
# WeSpeaker computes on 16-bit values, and 3D-Speaker on samples in [−1, 1]. Because the mean is subtracted,
# the scale affects only the level of Kaldi's energy floor.
FEATURE_OVERRIDES: dict[str, dict[str, Any]] = {
    "wespeaker": {"window": "hamming", "least_energy": KALDI_ENERGY_FLOOR},
    "3d-speaker": {"window": "povey", "least_energy": KALDI_ENERGY_FLOOR * FULL_SCALE**2},
}
MIN_INPUT_FRAMES = 40  # a shorter window is repeated, because pooling needs several frames after the strides
INVALID_MODEL_MESSAGE = "not an ONNX model, or truncated. Export or copy it again."
SUPPORTED_MODELS = "Use a WeSpeaker or 3D-Speaker export, or a model whose only input is a waveform."
MISSING_EXTRA_MESSAGE = "a pretrained embedder needs onnxruntime. Install Voxkin with the extra [neural]."


class OnnxEmbedder:
    """An `Embedder` that runs the serialized ONNX model `content`. `source` names it in error messages.

    `sha256` identifies the exported model, of which `content` may be an optimized form.
    """

    def __init__(
        self, content: bytes, family: Family, source: str = "the embedder", sha256: str = ""
    ) -> None:
        if not find_spec("onnxruntime"):
            raise InputError(MISSING_EXTRA_MESSAGE)
        self.content = content
        self.sha256 = sha256 or hashlib.sha256(content).hexdigest()
        self._source = source
        self.family = self._detect_family() if family == "auto" else family

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the inference session, which cannot be pickled."""
        return OnnxEmbedder, (self.content, self.family, self._source, self.sha256)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OnnxEmbedder) and (self.family, self.content) == (
            other.family,
            other.content,
        )

    def __hash__(self) -> int:
        return hash(self.sha256)

    def with_content(self, content: bytes) -> "OnnxEmbedder":
        """Return an embedder that runs `content`, another form of the same model."""
        return OnnxEmbedder(content, self.family, self._source, self.sha256)

    @cached_property
    def _session(self) -> Any:
        try:
            session = create_session(self.content)
        except Exception:  # onnxruntime's errors have no narrower base class
            raise InputError(f"{self._source}: {INVALID_MODEL_MESSAGE}") from None
        shapes = [model_input.shape for model_input in session.get_inputs()]
        if len(shapes) != 1 or not (_is_filterbank_shape(shapes[0]) or _is_waveform_shape(shapes[0])):
            raise InputError(
                f"{self._source}: its inputs are shaped {shapes}, not filterbank features shaped (batch, "
                f"variable frames, bands) or a waveform shaped (batch, variable samples). {SUPPORTED_MODELS}"
            )
        return session

    @cached_property
    def _input(self) -> Any:
        return self._session.get_inputs()[0]

    @cached_property
    def _metadata(self) -> dict[str, str]:
        return dict(self._session.get_modelmeta().custom_metadata_map)

    def get_feature_config(self, recipe_config: FeatureConfig) -> FeatureConfig:
        """Return `recipe_config` with the window, energy floor and bands that the model was trained on."""
        if self.family == "waveform":
            sample_rate = int(self._metadata.get("sample_rate", recipe_config.sample_rate))
            return _build_waveform_config(recipe_config, sample_rate)
        band_count = int(self._input.shape[2])
        overrides = {**FEATURE_OVERRIDES[self.family], "bands": band_count, "cepstra": band_count}
        return recipe_config.model_copy(update=overrides)

    def embed_windows(self, windows: Sequence[Float32]) -> Float32:
        # One at a time: a batch measured no faster, and padding would change the pooled statistics.
        return np.array([self.extract_embedding(window) for window in windows])

    def extract_embedding(self, frames: Float32) -> Float32:
        """Map the frames of `get_feature_config`, (frames, dimensions), to one vector, (embedding_dim,)."""
        outputs = self._session.run(None, {self._input.name: self.build_input(frames)})
        return np.ravel(outputs[-1])

    def build_input(self, frames: Float32) -> Float32:
        """Return the model's input tensor, a batch of one."""
        shape = (max(len(frames), MIN_INPUT_FRAMES), frames.shape[1])
        if self.family != "waveform":
            return np.resize(frames - frames.mean(axis=0), (1, *shape))
        # sherpa-onnx's metadata marks the models that take 16-bit sample values.
        scale = FULL_SCALE if self._metadata.get("normalize_samples") == "0" else 1
        return np.resize(frames * scale, shape).reshape(*[1] * (len(self._input.shape) - 1), -1)

    def validate_output(self) -> None:
        """Raise `InputError` unless inputs of different lengths give finite vectors of the same size."""
        if (self.family == "waveform") != _is_waveform_shape(self._input.shape):
            raise InputError(
                f"{self._source}: family={self.family} does not suit its input, shaped {self._input.shape}. "
                "Set family=auto."
            )
        try:
            dimensions = self.get_feature_config(FeatureConfig(deltas=0)).dimensions
            frames = 0.1 * np.random.default_rng(0).standard_normal((120, dimensions), np.float32)
            short_embedding = self.extract_embedding(frames[:MIN_INPUT_FRAMES])
            long_embedding = self.extract_embedding(frames)
            is_valid = short_embedding.shape == long_embedding.shape and np.isfinite(long_embedding).all()
        except Exception:
            is_valid = False
        if not is_valid:
            raise InputError(
                f"{self._source}: it does not return one fixed-size vector for float32 input of 0.4 s or "
                f"more. {SUPPORTED_MODELS}"
            )

    def to_state_dict(self) -> StateDict:
        return {
            "onnx": np.frombuffer(self.content, np.uint8),
            "family": text_to_array(self.family),
            "sha256": text_to_array(self.sha256),
        }

    @classmethod
    def from_state_dict(cls, state: StateDict) -> Self:
        family: Any = array_to_text(state["family"])
        return cls(state["onnx"].tobytes(), family, sha256=array_to_text(state["sha256"]))

    def _detect_family(self) -> Family:
        if _is_waveform_shape(self._input.shape):
            return "waveform"
        framework = self._metadata.get("framework")
        if framework in ("wespeaker", "3d-speaker"):
            return "wespeaker" if framework == "wespeaker" else "3d-speaker"
        has_wespeaker_axis_names = self._input.shape[:2] == ["B", "T"]
        return "wespeaker" if has_wespeaker_axis_names else "3d-speaker"


def fetch_embedder(source: str, family: Family) -> OnnxEmbedder:
    """Load and validate `source`, which `find_embedder_file` describes."""
    if not find_spec("onnxruntime") or not find_spec("onnx"):
        raise InputError(MISSING_EXTRA_MESSAGE)
    from voxkin.embeddings.onnx_files import read_onnx_file  # optional, and slow to load

    embedder = OnnxEmbedder(read_onnx_file(find_embedder_file(source)), family, source)
    embedder.validate_output()
    return embedder


@cache
def _build_waveform_config(recipe_config: FeatureConfig, sample_rate: int) -> WaveformConfig:
    """The filterbank serves only the VAD."""
    high_hz = min(MfccSettings().high_hz, sample_rate / 2)
    return WaveformConfig(
        sample_rate=sample_rate, high_hz=high_hz, shift_ms=recipe_config.shift_ms, speech=recipe_config.speech
    )


def _is_filterbank_shape(shape: Sequence[int | str | None]) -> bool:
    """Whether `shape` is (batch, variable frames, fixed bands)."""
    return len(shape) == 3 and not isinstance(shape[1], int) and isinstance(shape[2], int)


def _is_waveform_shape(shape: Sequence[int | str | None]) -> bool:
    """Whether `shape` is (samples,), (batch, samples) or (batch, 1, samples), with variable samples."""
    has_one_channel = len(shape) in (1, 2) or (len(shape) == 3 and shape[1] == 1)
    return has_one_channel and not isinstance(shape[-1], int)
