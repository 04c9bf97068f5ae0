"""A stored voiceprint: compressed safetensors bytes, then a SHA-256 of them and the model's fingerprint.

Earlier versions wrote the arrays of `Voiceprint.to_state_dict` uncompressed, which is read too.
"""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import zstandard
from numpy.typing import DTypeLike

from voxkin.arrays import StateDict, add_key_prefix, array_to_text, text_to_array
from voxkin.errors import InputError
from voxkin.frontend.quality import Quality
from voxkin.inference.bandwidth import count_narrowband_sides, select_subsystems
from voxkin.inference.model import Model
from voxkin.inference.probe import Voiceprint
from voxkin.models.packed import PackedGmmStats
from voxkin.serialization.quantized_stats import dequantize_stats, quantize_stats
from voxkin.systems.gmm_ubm.config import GmmUbmConfig
from voxkin.systems.prompted.config import TextPromptedConfig
from voxkin.tensor_io import deserialize_arrays, serialize_arrays

CHECKSUM_BYTES = 32
MAX_DECOMPRESSED_BYTES = 1 << 28
MAX_QUANTIZATION_STEP = 0.5  # in σ · frames
MIN_QUANTIZATION_STEP = 1 / 256  # so that the sums of any enrollment fit in int32
MAX_MEAN_ERROR = 1 / 16  # of a MAP-adapted mean from one rounding, in σ
# The step is halved at each of these durations of speech, so that repeated additions leave a bounded error.
REFINEMENT_SECONDS = (40, 80, 160)
# A small window gives small blocks, each with its own Huffman table. Short matches would cost space.
COMPRESSION = zstandard.ZstdCompressionParameters.from_level(1, window_log=14, hash_log=10, min_match=7)
# By the last level of the key. Each transform is estimated anew when speech is added.
STORED_DTYPES = {"transforms": np.float16, "affinity": np.float32, "impostor_scores": np.float32}
LOADED_DTYPES = {"transforms": np.float32, "affinity": np.float64, "impostor_scores": np.float64}


def pack_voiceprint(voiceprint: Voiceprint, model: Model, utterance_digests: Sequence[str]) -> bytes:
    """Serialize a voiceprint of `model` with the digests of the utterances from which it was enrolled."""
    # The format stores a scalar with shape (1,).
    arrays = {name: np.atleast_1d(values) for name, values in voiceprint.to_state_dict().items()}
    arrays["clips"] = text_to_array(" ".join(utterance_digests))
    for prefix in _find_prefixes(arrays, "offsets"):
        if not arrays[f"{prefix}/spreads"].size:  # rounded means would bias the adapted variances
            stats = PackedGmmStats.from_state_dict(_get_section(arrays, prefix))
            for key in stats.to_state_dict():
                del arrays[f"{prefix}/{key}"]
            quantized = quantize_stats(stats, _get_quantization_step(model, voiceprint, prefix))
            arrays |= add_key_prefix(prefix, quantized)
    compressor = zstandard.ZstdCompressor(compression_params=COMPRESSION)
    content = compressor.compress(serialize_arrays(_convert_dtypes(arrays, STORED_DTYPES)))
    return content + _compute_checksum(content, voiceprint.fingerprint)


def unpack_voiceprint(
    packed: bytes, model: Model, speaker_name: str, test_quality: Quality | None = None
) -> tuple[Voiceprint, list[str]]:
    """Invert `pack_voiceprint`, up to its rounding. `speaker_name` is for the error message.

    With `test_quality`, the voiceprint is valid only for scoring that recording, and must not be stored.
    """
    content = verify_checksum(packed, model.fingerprint, speaker_name)
    if content.startswith(zstandard.FRAME_HEADER):
        content = _decompress_content(content, speaker_name)
    try:
        return _decode_content(content, model, test_quality)
    except (LookupError, ValueError) as error:  # the checksum does not prove that Voxkin wrote the content
        raise InputError(
            f"the voiceprint of {speaker_name!r} is malformed. Delete the speaker and enroll again."
        ) from error


def verify_checksum(packed: bytes, fingerprint: str, speaker_name: str) -> bytes:
    """Return `packed` without its checksum. Raises `InputError` if the checksum does not match."""
    content = packed[:-CHECKSUM_BYTES]
    if _compute_checksum(content, fingerprint) != packed[-CHECKSUM_BYTES:]:
        raise InputError(
            f"the voiceprint of {speaker_name!r} is damaged. Restore a backup, or delete it and enroll again."
        )
    return content


def _compute_checksum(content: bytes, fingerprint: str) -> bytes:
    return hashlib.sha256(content + fingerprint.encode()).digest()


def _decompress_content(content: bytes, speaker_name: str) -> bytes:
    """The checksum has no key, so an imported voiceprint that passes it can still have any content."""
    with suppress(zstandard.ZstdError):
        if 0 <= zstandard.frame_content_size(content) <= MAX_DECOMPRESSED_BYTES:
            return zstandard.decompress(content)
    raise InputError(
        f"the voiceprint of {speaker_name!r} is corrupt, or decompresses to over "
        f"{MAX_DECOMPRESSED_BYTES >> 20} MB. Delete the speaker and enroll again."
    )


def _decode_content(
    content: bytes, model: Model, test_quality: Quality | None
) -> tuple[Voiceprint, list[str]]:
    arrays = deserialize_arrays(content)
    if test_quality is not None:
        arrays = _select_scored_arrays(arrays, model, test_quality)
    arrays = _convert_dtypes(arrays, LOADED_DTYPES)
    for prefix in _find_prefixes(arrays, "occupancy_units"):
        stats = dequantize_stats(_get_section(arrays, prefix))
        arrays |= add_key_prefix(prefix, stats.to_state_dict())
    return model.deserialize_voiceprint(arrays), array_to_text(arrays["clips"]).split()


def _select_scored_arrays(arrays: StateDict, model: Model, test_quality: Quality) -> StateDict:
    """Return `arrays` without the baseline, and without the subsystems for another bandwidth."""
    speech_seconds, wideband_seconds, _ = arrays["quality"]
    narrowband_sides = count_narrowband_sides(test_quality, speech_seconds, wideband_seconds)
    selections = select_subsystems(model.bandwidths, narrowband_sides)
    prefixes = ("baseline/", *(f"parts/{name}/" for name, is_scored in selections.items() if not is_scored))
    return {key: values for key, values in arrays.items() if not key.startswith(prefixes)}


def _find_prefixes(arrays: StateDict, last_level: str) -> list[str]:
    suffix = f"/{last_level}"
    return [key.removesuffix(suffix) for key in arrays if key.endswith(suffix)]


def _get_section(arrays: StateDict, prefix: str) -> StateDict:
    start = f"{prefix}/"
    return {key.removeprefix(start): values for key, values in arrays.items() if key.startswith(start)}


def _convert_dtypes(arrays: StateDict, dtypes: Mapping[str, DTypeLike]) -> StateDict:
    return {
        key: values.astype(dtypes.get(key.rpartition("/")[2], values.dtype), copy=False)
        for key, values in arrays.items()
    }


def _get_quantization_step(model: Model, voiceprint: Voiceprint, prefix: str) -> float:
    """Return the step for the statistics at `prefix`. A recipe with weaker MAP smoothing gets a finer one."""
    if voiceprint.baseline and prefix.startswith("baseline/"):
        return _get_quantization_step(model, voiceprint.baseline, prefix.removeprefix("baseline/"))
    config = model.recipe.get_subsystem_configs()[prefix.split("/")[1]]
    assert isinstance(config, GmmUbmConfig | TextPromptedConfig)
    relevance = config.map.mean_relevance if isinstance(config, GmmUbmConfig) else config.enrolment.relevance
    step = min(2 * MAX_MEAN_ERROR * relevance, MAX_QUANTIZATION_STEP)
    halving_count = sum(voiceprint.speech_seconds >= seconds for seconds in REFINEMENT_SECONDS)
    return max(step * 0.5**halving_count, MIN_QUANTIZATION_STEP)
