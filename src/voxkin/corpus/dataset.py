"""Utterance metadata and labels. No audio is read here."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from voxkin.arrays import Seconds
from voxkin.corpus.tables import read_keyed_rows
from voxkin.corpus.wav_scp import Recording
from voxkin.errors import raise_problems

GENDERS = {
    **dict.fromkeys(("m", "male", "man", "male_masculine"), "m"),
    **dict.fromkeys(("f", "female", "woman", "female_feminine"), "f"),
}
MISSING_LABELS = ("unknown", "u", "none", "na", "n/a", "nan", "null", "?", "-")
# Common Voice's other answers. These speakers are treated like those without a label.
UNMODELED_GENDERS = ("other", "non-binary", "intersex", "transgender", "do_not_wish_to_say")

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Utterance:
    """A recording, or its segment from `start` to `end`."""

    id: str
    speaker: str
    recording: Recording
    source_location: str = ""  # the file and line that list it, for error messages
    start: Seconds = 0
    end: Seconds | None = None
    text: str | None = None


@dataclass(frozen=True)
class Dataset:
    """Utterances sorted by id, so that no result depends on the order of lines in a list."""

    directory: Path
    utterances: tuple[Utterance, ...]
    is_complete: bool = True  # false for a subset, whose label files may also list other ids

    @classmethod
    def from_utterances(
        cls, directory: Path, utterances: Iterable[Utterance], *, is_complete: bool = True
    ) -> "Dataset":
        return cls(directory, tuple(sorted(utterances, key=lambda utterance: utterance.id)), is_complete)

    def exclude_speakers(self, speakers: Collection[str]) -> "Dataset":
        remaining = tuple(utterance for utterance in self.utterances if utterance.speaker not in speakers)
        return Dataset(self.directory, remaining, is_complete=False)

    def read_labels(self, name: str, *, use_speaker_labels: bool = True) -> dict[str, str]:
        """Return lower-case labels by utterance id, from `utt2NAME` or else `spk2NAME`.

        Utterances without a label are omitted.
        """
        speaker_labels = self._read_label_file("spk", name) if use_speaker_labels else {}
        utterance_labels = self._read_label_file("utt", name)
        labels = {}
        for utterance in self.utterances:
            label = utterance_labels.get(utterance.id) or speaker_labels.get(utterance.speaker)
            if label:
                labels[utterance.id] = label
        return labels

    def _read_label_file(self, key_type: Literal["spk", "utt"], name: str) -> dict[str, str]:
        path = self.directory / f"{key_type}2{name}"
        if not path.exists():
            return {}
        problems: list[str] = []
        rows = read_keyed_rows(path, f"{key_type} [{name}]", problems)
        labels = {}
        for key, row in rows.items():
            label = "".join(row.fields[1:]).lower()
            if label in MISSING_LABELS or (name == "gender" and label in UNMODELED_GENDERS):
                continue
            if name != "gender" or not label:
                labels[key] = label
            elif label in GENDERS:
                labels[key] = GENDERS[label]
            else:
                problems.append(
                    f"{row.source_location}: {label!r} is not a gender label. Use m or f, or remove the line."
                )

        known_ids = {item.speaker if key_type == "spk" else item.id for item in self.utterances}
        if self.is_complete and rows and known_ids.isdisjoint(rows):
            problems.append(f"{path}: none of its ids is in the data. Check their spelling.")
        raise_problems(problems)
        unknown_ids = rows.keys() - known_ids
        unlabeled_ids = known_ids - rows.keys()
        if self.is_complete and unknown_ids and unlabeled_ids:
            log.warning(
                "%s: %d ids, such as %s, are not in the data.", path, len(unknown_ids), min(unknown_ids)
            )
        return labels
