"""Adding strongly accepted speech to a voiceprint, in a way that an impostor can't use to drift it.

Speech is added only if it also matches the baseline: the voiceprint as it was enrolled, which updates never
change. So no update makes the next one easier to obtain, and a sequence of voices that leads from the speaker
to an impostor stops where it would have stopped without updates.
"""

import logging
from dataclasses import replace

from voxkin.inference.embedding_index import serialize_search_embedding
from voxkin.inference.model import Model
from voxkin.inference.probe import Probe, Voiceprint
from voxkin.inference.verdict import Verdict
from voxkin.serialization.model_io import serialize_model
from voxkin.serialization.voiceprint_io import pack_voiceprint, unpack_voiceprint
from voxkin.store.store import SpeakerRecord, Store

UPDATE_FAR_DIVISOR = 100  # a strong accept is one at a hundredth of the target FAR
MAX_UPDATE_SECONDS = 120  # a long recording adds only the speech of its excerpts to the baseline

logger = logging.getLogger(__name__)


def update_stored_voiceprint(
    store: Store, model: Model, speaker: SpeakerRecord, probe: Probe, threshold: float | None
) -> bool:
    """Add the accepted `probe` if it reaches `threshold`, and return whether the voiceprint was written."""
    entry = store.read_voiceprint(speaker.name)
    is_written = False
    if entry is not None and entry[0].revision == speaker.revision:
        voiceprint, utterance_digests = unpack_voiceprint(entry[1], model, speaker.name)
        updated_voiceprint = extend_voiceprint(model, speaker.name, voiceprint, probe, threshold)
        if updated_voiceprint is None:
            return False
        is_written = store.write_voiceprint(
            speaker.name,
            speaker,
            pack_voiceprint(updated_voiceprint, model, utterance_digests),
            fingerprint=model.fingerprint,
            get_model_bytes=lambda: serialize_model(model),
            speech_seconds=updated_voiceprint.speech_seconds,
            search_embedding=serialize_search_embedding(model, updated_voiceprint),
            consent=None,
        )
    if not is_written:
        logger.info("The voiceprint was not updated, because another writer changed it.")
    return is_written


def extend_voiceprint(
    model: Model, name: str, voiceprint: Voiceprint, probe: Probe, threshold: float | None
) -> Voiceprint | None:
    """Return `voiceprint` with the speech of `probe`, or None if that is not a strong accept.

    Updates hold at most as much speech as the baseline, up to MAX_UPDATE_SECONDS. A longer `probe` is
    truncated, and if it does not fit beside the earlier updates, it replaces them.
    """
    baseline = voiceprint.baseline or voiceprint
    max_update_seconds = min(baseline.speech_seconds, MAX_UPDATE_SECONDS)
    if probe.quality.speech_seconds > max_update_seconds:
        probe = model.prepare(probe.audio.slice_seconds(0, max_update_seconds))
    if voiceprint.word_models is not None:  # the prompt is in a language that the model cannot align
        probe = probe.with_transcript(None)
    references = [baseline] if voiceprint is baseline else [baseline, voiceprint]
    gallery = model.gather(references, [name] * len(references))
    for verdict in model.judge(probe, gallery, threshold=threshold):
        if not verdict:
            logger.info("The voiceprint was not updated, because %s", _describe_refusal(verdict))
            return None

    update_seconds = voiceprint.speech_seconds - baseline.speech_seconds + probe.quality.speech_seconds
    previous = voiceprint if update_seconds <= max_update_seconds else baseline
    extended_voiceprint = model.enroll([probe], previous).with_audio_fingerprint(previous, [probe])
    return replace(extended_voiceprint, baseline=baseline, word_models=voiceprint.word_models)


def _describe_refusal(verdict: Verdict) -> str:
    if verdict.threshold is not None and verdict.llr < verdict.threshold:
        return f"an update needs an LLR of {verdict.threshold:.1f}, and this one has {verdict.llr:.1f}."
    return verdict.reason
