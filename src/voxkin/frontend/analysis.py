"""The front-end results of one recording, computed once and shared by every subsystem."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

from voxkin.arrays import Float32, Float64, Mask, Seconds
from voxkin.frontend.audio import Audio
from voxkin.frontend.bandwidth import BANDWIDTH_FILTERBANK, has_spectral_images
from voxkin.frontend.channels import select_channel
from voxkin.frontend.dither import remove_gate_dither
from voxkin.frontend.excerpts import is_long_recording, join_selected_frames, select_excerpt_frames
from voxkin.frontend.features import (
    FeatureConfig,
    Features,
    WaveformConfig,
    build_features,
    select_waveform_frames,
    spans_to_speech_mask,
    subtract_cepstral_mean,
)
from voxkin.frontend.mfcc import MfccSettings, compute_mel_energies_in_parallel, mel_energies
from voxkin.frontend.quality import (
    Quality,
    compute_quality_frame_power,
    estimate_quality,
    get_quality_speech_mask,
)
from voxkin.frontend.speech import VadConfig, detect_speech
from voxkin.frontend.streamed_audio import StreamedAudio

Value = TypeVar("Value")

NARROWBAND_RATE = 8000


@dataclass
class _CacheEntry:
    """Each entry has its own lock, so that threads can compute different entries concurrently."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    value: Any = None


class Analysis:
    """One mono recording, with each distinct resampling, filterbank and VAD pass computed at most once.

    Any number of threads may share an instance. The `get_*` methods return the cached arrays themselves,
    which callers must not modify. Multichannel `audio` is reduced with `select_channel`.
    """

    def __init__(self, audio: Audio) -> None:
        self.audio = select_channel(audio)
        self._cache: dict[Hashable, _CacheEntry] = {}
        self._cache_lock = threading.Lock()
        self._summaries: dict[Hashable, _CacheEntry] = {}
        self._excerpts = _CacheEntry()

    def __getstate__(self) -> tuple[Audio, dict[Hashable, Any]]:
        """Omit the locks, which cannot be pickled, and the cached arrays, which are cheap to recompute."""
        return self.audio, {key: entry.value for key, entry in self._summaries.items()}

    def __setstate__(self, state: tuple[Audio, dict[Hashable, Any]]) -> None:
        audio, summaries = state
        Analysis.__init__(self, audio)
        self._summaries = {key: _CacheEntry(value=value) for key, value in summaries.items()}

    @property
    def quality(self) -> Quality:
        """The speech duration, SNR, bandwidth and clipping of the recording."""
        return self.get_summary("quality", lambda: estimate_quality(self))

    @property
    def excerpts(self) -> "Analysis":
        """The audio that represents the voice: this recording or, if it is long, its joined excerpts."""
        if not is_long_recording(self.audio):
            return self
        return next(iter(_compute_once(self._excerpts, self._analyze_excerpts)), self)

    def reduce_to_excerpts(self) -> "Analysis":
        """Return an analysis of `excerpts`, with the summaries that the whole recording has so far."""
        reduced = Analysis(self.excerpts.audio)
        reduced._summaries = dict(self._summaries)
        reduced._cache = dict(self.excerpts._cache)
        return reduced

    def get_samples(self, sample_rate: int) -> Float32:
        """Return the samples at `sample_rate` Hz, shaped (samples,), after `remove_gate_dither`."""
        audio = self.get_cached("without_dither", lambda: remove_gate_dither(self.audio))
        if sample_rate == audio.rate:
            return audio.samples
        return self.get_cached(("samples", sample_rate), lambda: audio.resample(sample_rate).samples)

    def get_mel_energies(self, config: MfccSettings) -> Float32:
        """Return the mel energies, (frames, bands). Configs with the same `filterbank_key` share them."""
        return self.get_cached(
            ("mel_energies", config.filterbank_key),
            lambda: self._compute_mel_energies(config),
        )

    def get_speech_mask(self, config: MfccSettings, vad_config: VadConfig) -> Mask:
        """Return which frames of `get_mel_energies(config)` are speech, shaped (frames,)."""
        return self.get_cached(
            ("speech_mask", config.filterbank_key, vad_config),
            lambda: detect_speech(self.get_mel_energies(config), config, vad_config),
        )

    def compute_features(
        self, config: FeatureConfig, *, margin: Seconds = 0, spans: Float64 | None = None
    ) -> Features:
        """Return the feature frames of the speech, in new arrays.

        Non-silent frames within `margin` seconds of speech are kept too. `spans`, shaped (count, 2), gives
        the start and end of each speech segment in seconds, and replaces the VAD.
        """
        return self.defer_features(config, margin=margin, spans=spans)()

    def defer_features(
        self, config: FeatureConfig, *, margin: Seconds = 0, spans: Float64 | None = None
    ) -> Callable[[], Features]:
        """Return the last step of `compute_features`, so that the caller can free the samples before it."""
        if config.remove_images and self.get_cached("has_images", self._has_spectral_images):
            narrowband = self.get_cached("narrowband", lambda: Analysis(self.audio.resample(NARROWBAND_RATE)))
            return narrowband.defer_features(config, margin=margin, spans=spans)
        energies = self.get_mel_energies(config)
        if spans is None:
            speech_mask = self.get_speech_mask(config, config.speech)
        else:
            speech_mask = spans_to_speech_mask(spans, len(energies), config.frame_shift_seconds)
        if isinstance(config, WaveformConfig):
            return partial(select_waveform_frames, self.get_samples(config.sample_rate), speech_mask, config)
        return partial(build_features, energies, speech_mask, config, margin=margin)

    def compute_span_frames(self, config: FeatureConfig, spans: Float64) -> list[Float32]:
        """Return the frames of `compute_features` for each of `spans` alone, from one pass over the audio."""
        all_frames_config = config.model_copy(
            update={"subtract_mean": False, "speech": VadConfig(detect=False)}
        )
        all_frames = self.compute_features(all_frames_config).frames
        results = []
        for span in spans:
            frames = all_frames[spans_to_speech_mask(span, len(all_frames), config.frame_shift_seconds)]
            if not isinstance(config, WaveformConfig):
                subtract_cepstral_mean(frames, np.ones(len(frames), bool), config)
            results.append(frames)
        return results

    def clear_cache(self) -> None:
        """Free the cached arrays, which are recomputed on demand. The summaries are kept."""
        for analysis in [self, *(self._excerpts.value or [])]:
            analysis._cache = {}

    def get_cached(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return `compute()`, which runs once for each `key`. It must not return None."""
        return _compute_once(self._get_entry(self._cache, key), compute)

    def get_summary(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Like `get_cached`, for a small value that is kept by `clear_cache` and `reduce_to_excerpts`."""
        return _compute_once(self._get_entry(self._summaries, key), compute)

    def _get_entry(self, entries: dict[Hashable, _CacheEntry], key: Hashable) -> _CacheEntry:
        # The lookup is locked because comparing pydantic keys runs Python code, so it is not atomic.
        with self._cache_lock:
            return entries.setdefault(key, _CacheEntry())

    def _compute_mel_energies(self, config: MfccSettings) -> Float32:
        if isinstance(self.audio, StreamedAudio):
            return self.audio.compute_mel_energies(config)
        samples = self.get_samples(config.sample_rate)
        if is_long_recording(self.audio):
            return compute_mel_energies_in_parallel(samples, config)
        return mel_energies(samples, config)

    def _analyze_excerpts(self) -> list["Analysis"]:
        """Return a list of one analysis, or an empty one if the excerpts would have no speech."""
        speech_mask = get_quality_speech_mask(self)
        if not speech_mask.any():
            return []
        is_selected = select_excerpt_frames(speech_mask, compute_quality_frame_power(self))
        excerpts = Analysis(join_selected_frames(self.audio, is_selected))
        return [excerpts] if get_quality_speech_mask(excerpts).any() else []

    def _has_spectral_images(self) -> bool:
        if self.audio.rate <= NARROWBAND_RATE or self.quality.is_wideband or not self.quality.speech_seconds:
            return False
        samples = self.excerpts.get_samples(BANDWIDTH_FILTERBANK.sample_rate)
        return has_spectral_images(samples, self.excerpts.get_mel_energies(BANDWIDTH_FILTERBANK))


def _compute_once(entry: _CacheEntry, compute: Callable[[], Value]) -> Value:
    with entry.lock:
        if entry.value is None:
            entry.value = compute()
        value: Value = entry.value
        return value
