"""The results of diarization and search, and the RTTM format."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Literal, Self

from voxkin.arrays import Seconds


@dataclass(frozen=True)
class Turn:
    """The time from `start` to `end`, in seconds from the start of the file, in which `speaker` talks."""

    start: Seconds
    end: Seconds
    speaker: str


@dataclass(frozen=True)
class DiarizedSpeaker:
    """One speaker of a recording.

    Attributes
    ----------
    label
        `speaker_1`, `speaker_2` and so on, in order of first appearance. Turns refer to it.
    speech_seconds
        The total duration of the speaker's turns.
    name
        The enrolled speaker that matches, or None if none does or identification was not requested.
    llr
        The log-likelihood ratio against the voiceprint of `name`, if there is a name.
    """

    label: str
    speech_seconds: Seconds
    name: str | None = None
    llr: float | None = None


@dataclass(frozen=True)
class Diarization:
    """Who speaks when in one recording.

    Attributes
    ----------
    start, end
        The time range that was analyzed, in seconds from the start of the file.
    speakers
        The speakers in order of first appearance. It is empty if there is no speech.
    turns
        The turns in order of time. They do not overlap.
    """

    start: Seconds
    end: Seconds
    speakers: list[DiarizedSpeaker]
    turns: list[Turn]

    def get_turns(self, label: str) -> list[Turn]:
        """Return the turns of the speaker `label`."""
        return [turn for turn in self.turns if turn.speaker == label]

    def to_rttm(self, recording_id: str) -> str:
        """Return the turns as RTTM text. An identified speaker has the enrolled name instead of the label."""
        names = {speaker.label: speaker.name or speaker.label for speaker in self.speakers}
        return format_rttm(recording_id, [replace(turn, speaker=names[turn.speaker]) for turn in self.turns])

    def shift_times(self, offset: Seconds) -> Self:
        """Return the result for audio that starts `offset` seconds into its file."""
        start = round(self.start + offset, 3)
        end = round(self.end + offset, 3)
        return replace(self, start=start, end=end, turns=_shift_turns(self.turns, offset))


@dataclass(frozen=True)
class RecordingMatch:
    """The result of a search in one recording. In Python, it is true only if `decision` is `accept`.

    Attributes
    ----------
    recording
        The path, or `recording N` for audio in memory.
    decision
        `accept` if the speaker talks in it, `reject` if not, and `undecided` if it can't be read or scored.
    reason
        An explanation of the decision.
    reason_code
        `match`, `voice_mismatch`, `insufficient_evidence`, `no_speech` or `unreadable_audio`.
    llr, threshold
        The highest log-likelihood ratio among the recording's speakers, and the lowest that is accepted.
    turns
        Where the speaker talks. It is empty unless the decision is `accept`.
    """

    recording: str
    decision: Literal["accept", "reject", "undecided"]
    reason: str
    reason_code: str
    llr: float | None
    threshold: float | None
    turns: list[Turn]

    def __bool__(self) -> bool:
        return self.decision == "accept"

    def shift_times(self, offset: Seconds) -> Self:
        """Return the result for audio that starts `offset` seconds into its file."""
        return replace(self, turns=_shift_turns(self.turns, offset))


@dataclass(frozen=True)
class SpeakerSearch:
    """The result of a search for `name` in each of `recordings`, in the order in which they were given."""

    name: str
    recordings: list[RecordingMatch]

    def __bool__(self) -> bool:
        return any(self.recordings)

    def to_rttm(self) -> str:
        """Return the turns as RTTM text. A recording's id is its file's stem, or its path if stems repeat."""
        recording_ids = [PurePath(match.recording).stem for match in self.recordings]
        if len(set(recording_ids)) < len(recording_ids):
            recording_ids = [match.recording for match in self.recordings]
        return "".join(map(format_rttm, recording_ids, [match.turns for match in self.recordings]))


def _shift_turns(turns: Iterable[Turn], offset: Seconds) -> list[Turn]:
    return [Turn(round(turn.start + offset, 3), round(turn.end + offset, 3), turn.speaker) for turn in turns]


def sum_turn_seconds(turns: Iterable[Turn]) -> Seconds:
    return round(sum(turn.end - turn.start for turn in turns), 2)


def format_rttm(recording_id: str, turns: Sequence[Turn]) -> str:
    """Return one SPEAKER line for each turn. Whitespace separates the fields, so underscores replace it."""
    file_field = "_".join(recording_id.split())
    lines = []
    for turn in turns:
        speaker_field = "_".join(turn.speaker.split())
        times = f"{turn.start:.3f} {turn.end - turn.start:.3f}"
        lines.append(f"SPEAKER {file_field} 1 {times} <NA> <NA> {speaker_field} <NA> <NA>\n")
    return "".join(lines)
