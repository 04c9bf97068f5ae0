import numpy as np
import pytest

import voxkin
from voxkin.cli.timeline import format_time, format_timeline
from voxkin.diarization.speaker_scoring import remove_speakers
from voxkin.diarization.turns import Diarization, DiarizedSpeaker, RecordingMatch, SpeakerSearch, Turn

DIARIZATION = Diarization(
    start=0,
    end=20,
    speakers=[DiarizedSpeaker("speaker_1", 5, "Ann Lee", 7.0), DiarizedSpeaker("speaker_2", 2.25)],
    turns=[Turn(1, 6, "speaker_1"), Turn(17, 19.25, "speaker_2")],
)


def test_rttm_with_spaces_in_names_has_ten_fields():
    assert DIARIZATION.shift_times(10).to_rttm("my call").splitlines() == [
        "SPEAKER my_call 1 11.000 5.000 <NA> <NA> Ann_Lee <NA> <NA>",
        "SPEAKER my_call 1 27.000 2.250 <NA> <NA> speaker_2 <NA> <NA>",
    ]


def test_search_rttm_with_repeated_stems_uses_paths():
    paths = ["a/call.wav", "b/call.wav"]
    matches = [RecordingMatch(path, "accept", "", "match", 5, 3, [Turn(0, 1, "ann")]) for path in paths]
    assert [line.split()[1] for line in SpeakerSearch("ann", matches).to_rttm().splitlines()] == paths


def test_timeline_marks_full_and_partial_columns():
    assert format_timeline(DIARIZATION, 43).splitlines() == [
        "2 speakers, 2 turns",
        "Ann Lee   | #####              |    0:05.0",
        "speaker_2 |                 ##-|    0:02.2",
        "          0:00.0          0:20.0",
    ]


def test_format_time_carries_rounding_into_hours():
    assert format_time(3599.96) == "1:00:00.0"


@pytest.mark.parametrize(
    ("labels", "expected_ranges"),
    [({"speaker_1"}, [(16.7, 19.55)]), ({"speaker_1", "speaker_2"}, [(0, 0.9), (6.1, 16.9), (19.35, 20)])],
)
def test_remove_speakers_keeps_sound_between_turns_only_without_other_speakers(labels, expected_ranges):
    audio = voxkin.Audio(np.linspace(0, 1, 20 * 8000), 8000)
    expected = np.concatenate([audio.slice_seconds(*time_range).samples for time_range in expected_ranges])
    np.testing.assert_array_equal(remove_speakers(audio, DIARIZATION, labels).samples, expected)
