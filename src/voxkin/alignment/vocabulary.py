"""The acoustic units of an HMM, their state indices, and the pronunciation of words in those units."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from pydantic import Field

from voxkin.alignment.text import Lattice, parse_text, tokenize_text
from voxkin.config_base import BaseConfig
from voxkin.corpus.lexicon import ENGLISH_PHONES, LexiconEntries, Pronunciation, get_english_pronunciations
from voxkin.errors import InputError

SILENCE_UNIT = "<sil>"
FILLER_UNIT = "<unk>"
SILENCE_STATES = range(3)
FILLER_STATE = 3
FIRST_UNIT_STATE = FILLER_STATE + 1
MAX_UNITS = 1000


class UnitConfig(BaseConfig):
    """The recipe's `units.*` keys, which docs/recipes.md describes."""

    kind: Literal["phones", "words"] = "phones"
    states: int = Field(default=3, ge=1, le=32)
    english: bool = True
    min_examples: int = Field(default=10, ge=1)

    @property
    def has_dictionary(self) -> bool:
        """Whether the built-in English pronouncing dictionary applies."""
        return self.english and self.kind == "phones"


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Maps words to units, and units to HMM states.

    The states are ordered: three for silence, one for the filler, then `config.states` for each unit.
    """

    config: UnitConfig
    units: tuple[str, ...]
    entries: LexiconEntries  # the user's lexicon, which overrides the built-in dictionary
    _states_by_unit: dict[str, range] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if len(self.units) > MAX_UNITS:
            raise InputError(
                f"the model would have {len(self.units):,} units, which exceeds the limit of {MAX_UNITS:,}. "
                "Use fewer phones in the lexicon, or raise units.min_examples."
            )
        states_by_unit = {}
        for index, unit in enumerate(self.units):
            first_state = FIRST_UNIT_STATE + index * self.config.states
            states_by_unit[unit] = range(first_state, first_state + self.config.states)
        object.__setattr__(self, "_states_by_unit", states_by_unit)

    @classmethod
    def build_for_training(
        cls, config: UnitConfig, entries: LexiconEntries, texts: Sequence[str]
    ) -> "Vocabulary":
        """Choose the units: the frequent words of `texts`, the English phones, or the phones of `entries`."""
        if config.kind == "words":
            units = _select_closed_vocabulary(config, texts)
            return cls(config, units, {word: [(word,)] for word in units}).with_entries(entries)
        if config.english:
            return cls(config, ENGLISH_PHONES, entries)
        lexicon_units = {
            unit for variants in entries.values() for pronunciation in variants for unit in pronunciation
        }
        if not lexicon_units:
            raise InputError("units.english=false requires a lexicon. Pass one with --lexicon.")
        return cls(config, tuple(sorted(lexicon_units)), entries)

    def with_entries(self, entries: LexiconEntries) -> "Vocabulary":
        """Return a copy with additional lexicon `entries`, which may use only the existing units."""
        for word, pronunciations in entries.items():
            required_units = {unit for pronunciation in pronunciations for unit in pronunciation}
            if missing_units := required_units - set(self.units):
                raise InputError(
                    f"the lexicon entry {word!r} has the unit {min(missing_units)!r}, which the model lacks. "
                    "Use only units that the model was trained with."
                )
        return replace(self, entries={**self.entries, **entries})

    @property
    def state_count(self) -> int:
        return FIRST_UNIT_STATE + len(self.units) * self.config.states

    def get_unit_states(self, unit: str) -> range:
        return self._states_by_unit[unit]

    def get_state_unit(self, state: int) -> str:
        if state < FIRST_UNIT_STATE:
            return FILLER_UNIT if state == FILLER_STATE else SILENCE_UNIT
        return self.units[(state - FIRST_UNIT_STATE) // self.config.states]

    def get_pronunciations(self, word: str) -> Sequence[Pronunciation]:
        """Return the pronunciations of a case-folded `word`; empty if it is out of vocabulary."""
        if pronunciations := self.entries.get(word):
            return pronunciations
        return get_english_pronunciations(word) if self.config.has_dictionary else []

    def parse_text(self, text: str) -> Lattice:
        return parse_text(text, lambda word: bool(self.get_pronunciations(word)), english=self.config.english)


def _select_closed_vocabulary(config: UnitConfig, texts: Sequence[str]) -> tuple[str, ...]:
    """Select the words that occur `config.min_examples` times in transcripts made only of selected words."""
    transcripts = [_extract_words(text, config.english) for text in texts]
    while True:
        word_counts = Counter(word for words in transcripts for word in words)
        remaining_transcripts = [
            words for words in transcripts if all(word_counts[word] >= config.min_examples for word in words)
        ]
        if len(remaining_transcripts) == len(transcripts):
            break
        transcripts = remaining_transcripts
    if not word_counts:
        raise InputError(
            f"no set of words occurs {config.min_examples} times each in utterances that contain only those "
            "words. Add speech, or lower units.min_examples."
        )
    return tuple(sorted(word_counts))


def _extract_words(text: str, english: bool) -> list[str]:
    """Return one reading of `text`, with numerals read digit by digit and optional symbols skipped."""
    edges = parse_text(text, partial(_is_word_unit, english=english), english=english).edges
    words_by_position = {edge.start: edge.words for edge in edges if edge.end == edge.start + 1}
    optional_positions = {edge.start for edge in edges if not edge.words}
    return [
        word
        for position, words in words_by_position.items()
        if position not in optional_positions
        for word in words
    ]


def _is_word_unit(word: str, english: bool) -> bool:
    """Whether `word` can have its own HMM. An English digit is modeled by its name instead."""
    if tokenize_text(word) != [word] or word in "&%+@.":
        return False
    return not (word.isdigit() and (english or len(word) > 1))
