"""From probes of one speaker to a voiceprint."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from voxkin.arrays import Seconds
from voxkin.frontend.quality import Quality, SoundClass
from voxkin.inference.bandwidth import count_narrowband_sides, select_subsystems
from voxkin.inference.probe import Probe, Voiceprint
from voxkin.kernels.executor import Workers
from voxkin.progress import ProgressCallback, track_progress
from voxkin.systems.score_normalizer import NormalizerProbe, NormalizerVoiceprint

if TYPE_CHECKING:
    from voxkin.inference.model import Model


def enroll_speaker(
    model: "Model",
    probes: Sequence[Probe],
    previous: Voiceprint,
    test_probes: Sequence[Probe],
    workers: Workers | None,
    progress: ProgressCallback,
) -> Voiceprint:
    """Add the speech in `probes` to the voiceprint `previous`. See `Model.enroll`."""
    probes = [probe for probe in probes if _has_usable_speech(probe.quality)]
    # Excerpts have no transcript.
    probes = [probe.with_transcript(None) if probe.text and probe.is_long else probe for probe in probes]
    qualities = [probe.quality for probe in probes]
    speech_seconds = previous.speech_seconds + sum(quality.speech_seconds for quality in qualities)
    wideband_seconds = previous.wideband_seconds + sum(
        quality.speech_seconds for quality in qualities if quality.is_full_band
    )
    weighted_snr_sum = previous.snr_db * previous.speech_seconds + sum(
        quality.snr_db * quality.speech_seconds for quality in qualities
    )

    names = _select_required_subsystems(model, test_probes, speech_seconds, wideband_seconds)
    names = [name for name in names if name in model.enrolled_names]
    map_items = workers.map if workers else map
    if any(_has_telephone_augmentation(model, name) for name in names):
        # Simulate each copy now. Otherwise every subsystem's thread would simulate the same one.
        wideband_probes = [probe for probe in probes if probe.quality.is_wideband]
        list(map_items(lambda probe: probe.telephone_copy, wideband_probes))

    def enroll_subsystem(name: str) -> NormalizerVoiceprint | None:
        previous_voiceprint = previous.subsystems.get(name)
        subsystem_probes = [item for probe in probes for item in _get_enrollment_probes(model, probe, name)]
        if not subsystem_probes:
            return previous_voiceprint
        return model.subsystems[name].enroll_speaker(subsystem_probes, previous_voiceprint)

    results = track_progress(map_items(enroll_subsystem, names), progress, "Enrolling", len(names))
    subsystems = {name: result for name, result in zip(names, results, strict=True) if result is not None}
    for probe in probes:  # callers keep enrollment probes, which can hold many minutes of audio
        probe.clear_analysis_cache()
    snr_db = weighted_snr_sum / (speech_seconds or 1)
    return Voiceprint(
        model.fingerprint, subsystems, speech_seconds, wideband_seconds, snr_db, previous.word_models
    )


def _has_usable_speech(quality: Quality) -> bool:
    return quality.speech_seconds > 0 and quality.sound_class == SoundClass.SPEECH


def _select_required_subsystems(
    model: "Model", test_probes: Sequence[Probe], speech_seconds: Seconds, wideband_seconds: Seconds
) -> list[str]:
    """Return the names of the subsystems that would score any of `test_probes`, or all if there are none."""
    if not test_probes:
        return list(model.subsystems)
    selections = []
    for test in test_probes:
        narrowband_sides = count_narrowband_sides(test.quality, speech_seconds, wideband_seconds)
        selections.append(select_subsystems(model.bandwidths, narrowband_sides))
    return [name for name in model.subsystems if any(selection[name] for selection in selections)]


def _get_enrollment_probes(model: "Model", probe: Probe, name: str) -> list[NormalizerProbe]:
    """Return the subsystem's probe, plus a telephone copy if it was trained on simulated telephone speech."""
    if model.bandwidths[name] == "wide" and not probe.quality.is_full_band:
        return []
    probes = [probe]
    if probe.quality.is_wideband and _has_telephone_augmentation(model, name):
        probes.append(probe.telephone_copy)
    return [item.get_subsystem_probe(model.subsystems[name]) for item in probes]


def _has_telephone_augmentation(model: "Model", name: str) -> bool:
    augmentation = model.recipe.get_subsystem_configs()[name].simulation
    return bool(model.bandwidths[name] == "narrow" and augmentation.share and augmentation.telephone)
