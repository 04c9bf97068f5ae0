import numpy as np
import pytest

from voxkin import InputError
from voxkin.alignment.graph import build_alignment_graph
from voxkin.alignment.text import tokenize_text
from voxkin.alignment.vocabulary import UnitConfig, Vocabulary
from voxkin.corpus.lexicon import read_lexicon

ENGLISH_VOCABULARY = Vocabulary.build_for_training(UnitConfig(), {}, [])


def list_readings(text, vocabulary=ENGLISH_VOCABULARY):
    lattice = vocabulary.parse_text(text)
    prefixes_by_position = {0: {()}}
    for edge in lattice.edges:
        extended_prefixes = {words + edge.words for words in prefixes_by_position.get(edge.start, ())}
        prefixes_by_position.setdefault(edge.end, set()).update(extended_prefixes)
    return {" ".join(words) for words in prefixes_by_position[lattice.end]}


def count_graph_nodes(text):
    lattice = ENGLISH_VOCABULARY.parse_text(text)
    return len(build_alignment_graph(lattice, ENGLISH_VOCABULARY).graph.words)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("4 8 1 5", ["four eight one five"]),
        ("4815", ["four eight one five", "forty eight fifteen", "four thousand eight hundred and fifteen"]),
        ("62-31-53", ["sixty two thirty one fifty three", "six two three one five three"]),
        ("007", ["zero zero seven", "oh oh seven", "double oh seven"]),
        ("1905, 1900", ["nineteen oh five nineteen hundred"]),
        ("1,000,000", ["one million"]),
        ("4,8,1", ["four eight one"]),
        ("3.5 %", ["three point five percent", "three five"]),
        ("the 21st, 12th & 40th", ["the twenty first twelfth and fortieth"]),
        ("J.E.F.F. b2", ["j e f f b two"]),
        ("XKCD", ["x k c d"]),
        ("\u201cDon\u2019t,\u201d said 'Ren\u00e9e'\u2014OK?!", ["don't said ren\u00e9e ok"]),
        ("\uff14\u0668", ["four eight"]),
    ],
)
def test_parse_text_with_numerals_and_punctuation_includes_spoken_forms(text, expected):
    assert set(expected) <= list_readings(text)
    assert ENGLISH_VOCABULARY.parse_text(text).unknown_words == ()


def test_parse_text_with_hyphenated_lexicon_entry_keeps_one_word():
    assert list_readings("R2-D2!", ENGLISH_VOCABULARY.with_entries({"r2-d2": [("AA", "R")]})) == {"r2-d2"}


def test_parse_text_with_spaced_digits_has_one_reading():
    assert list_readings("4 8 1 5") == {"four eight one five"}


def test_tokenize_text_with_combining_marks_does_not_split_words():
    assert tokenize_text("नमस्ते, दुनिया") == ["नमस्ते", "दुनिया"]


def test_alignment_graph_with_long_digit_string_has_linear_size():
    digits = "".join(map(str, np.random.default_rng(0).integers(0, 10, 400)))
    assert count_graph_nodes(digits) < 14 * count_graph_nodes(digits[:40])


@pytest.mark.parametrize(
    ("text", "expected_reason"),
    [("hello zorblax", None), ("hi zorblax quuxly", "zorblax quuxly"), ("?! &", "no words")],
)
def test_alignment_graph_with_too_few_known_words_gives_reason(text, expected_reason):
    reason = build_alignment_graph(
        ENGLISH_VOCABULARY.parse_text(text), ENGLISH_VOCABULARY
    ).get_uncheckable_reason()
    if expected_reason is None:
        assert reason is None
    else:
        assert expected_reason in reason


def test_parse_text_above_length_limit_raises():
    with pytest.raises(InputError, match="limit of 500,000"):
        ENGLISH_VOCABULARY.parse_text("a " * 250_001)


def test_read_lexicon_accepts_common_formats_and_rejects_unknown_phones(tmp_path):
    (tmp_path / "lexicon").write_text(
        ";;; a note\nVoxkin  V AA1 K S\r\nvoxkin(2)\t0.5 v ow k s # rare\nvoxkin V AA K S"
    )
    assert read_lexicon(tmp_path / "lexicon", english=True) == {
        "voxkin": [("V", "AA", "K", "S"), ("V", "OW", "K", "S")]
    }
    (tmp_path / "lexicon").write_text("a AH\nfyra f y: r a\n")
    with pytest.raises(InputError, match=r"lexicon:2: 'Y:' is not an English phone"):
        read_lexicon(tmp_path / "lexicon", english=True)


def test_parse_text_without_english_reads_numerals_from_lexicon():
    swedish = Vocabulary.build_for_training(
        UnitConfig(english=False), {"4": [("f", "y")], "48": [("f", "o")]}, []
    )
    assert swedish.units == ("f", "o", "y")
    assert list_readings("48 44", swedish) == {"48 4 4"}
    assert swedish.parse_text("four 5").unknown_words == ("four", "5")


def test_vocabulary_with_word_units_selects_frequent_words():
    texts = ["1 two"] * 3 + ["one rare the"] + ["the thing", "the end", "the rest"]
    vocabulary = Vocabulary.build_for_training(UnitConfig(kind="words", min_examples=3), {}, texts)
    assert vocabulary.units == ("one", "two")
