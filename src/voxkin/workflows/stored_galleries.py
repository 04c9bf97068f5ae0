"""Building a gallery from the voiceprints in a store."""

import logging
from collections.abc import Sequence

from voxkin.errors import InputError
from voxkin.frontend.quality import Quality
from voxkin.inference.model import Model
from voxkin.inference.probe import Gallery
from voxkin.serialization.voiceprint_io import unpack_voiceprint
from voxkin.store.store import SpeakerRecord, Store

logger = logging.getLogger(__name__)


def read_gallery(
    store: Store, model: Model, names: Sequence[str], test_quality: Quality | None = None
) -> tuple[list[SpeakerRecord], Gallery]:
    """Return those of `names` that have an intact voiceprint of `model`, and their gallery.

    With `test_quality`, the gallery is valid only for scoring that recording, and takes less time to read.
    """
    speakers = []
    voiceprints = []
    for speaker, content in store.read_voiceprints(names):
        if speaker.fingerprint != model.fingerprint:  # enrolled with another model since it was listed
            continue
        try:
            voiceprint, _ = unpack_voiceprint(content, model, speaker.name, test_quality)
        except InputError as error:  # one damaged voiceprint must not fail the whole search
            logger.warning("Skipped a speaker: %s", error)
            continue
        speakers.append(speaker)
        voiceprints.append(voiceprint)
    return speakers, model.gather(voiceprints, [speaker.name for speaker in speakers])
