"""Text normalization: from written text to a lattice of the word sequences that it can be read as."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from voxkin.alignment import numerals
from voxkin.corpus.lexicon import normalize_spelling
from voxkin.errors import InputError

MAX_TEXT_LENGTH = 500_000  # characters: more than six hours of speech
# Each symbol is either read as its word or skipped.
SYMBOL_WORDS = {"&": "and", "%": "percent", "+": "plus", "@": "at", ".": "point"}
# Applied after all other punctuation is replaced with spaces. \w would split words at combining marks.
_TOKEN_PATTERN = re.compile(
    r"\d{1,3}(?:,\d{3})+(?![\d,]\d|\d)"  # a number with thousands separators
    r"|\d{1,9}(?:st|nd|rd|th)\b"  # an ordinal
    r"|\d+"
    r"|(?<=\d)\.(?=\d)"  # a decimal point
    r"|[&%+@]"
    r"|'?[^\s\d.,&%+@']+(?:'[^\s\d.,&%+@']*)*"  # a word, with its apostrophes
)
_INITIALISM_PATTERN = re.compile("[b-df-hj-np-tv-xz]{2,6}")  # no vowels, so it can be read letter by letter


class Edge(NamedTuple):
    """One reading of the text between two lattice positions. `words` is empty for a skipped symbol."""

    start: int
    end: int
    words: tuple[str, ...]


@dataclass(frozen=True)
class Lattice:
    """Every path of edges from position 0 to `end` is a reading of the text."""

    edges: tuple[Edge, ...]  # sorted by start
    end: int
    unknown_words: tuple[str, ...]  # out-of-vocabulary words, in text order


def tokenize_text(text: str) -> list[str]:
    """Split `text` into case-folded words, numerals in ASCII digits, and pronounceable symbols."""
    normalized_text = "".join(map(_normalize_character, normalize_spelling(text)))
    return _TOKEN_PATTERN.findall(normalized_text)


def validate_text(text: str) -> None:
    if not isinstance(text, str):
        raise InputError(f"a text or prompt must be a string, not {type(text).__name__}.")
    if len(text) > MAX_TEXT_LENGTH:
        raise InputError(
            f"the text has {len(text):,} characters, more than the limit of {MAX_TEXT_LENGTH:,}. Split it."
        )


def parse_text(text: str, is_known: Callable[[str], bool], *, english: bool = True) -> Lattice:
    """Build the lattice of readings of `text` that consist of words for which `is_known` is true.

    A token that has no such reading stays in the lattice, and is listed in `unknown_words`.
    """
    validate_text(text)
    is_known = cache(is_known)  # a long text repeats its words
    tokenize_chunk = cache(partial(_tokenize_chunk, is_known=is_known))
    tokens = [token for chunk in text.split() for token in tokenize_chunk(chunk)]
    edges: list[Edge] = []
    unknown_words: list[str] = []
    position = 0
    for token in tokens:
        if not (token[0].isdigit() or is_known(token)):
            token = token.strip("'")  # quotation marks
        token_edges = {
            edge for edge in _generate_token_readings(token, english) if all(map(is_known, edge.words))
        }
        digits = _extract_digits(token)
        position_count = len(digits) or 1  # each digit of a numeral has its own position
        for offset in range(position_count):
            if not any(edge.start <= offset < edge.end for edge in token_edges):
                word = digits[offset] if position_count > 1 else token
                unknown_words.append(word)
                token_edges.add(Edge(offset, offset + 1, (word,)))
        edges += [Edge(position + start, position + end, words) for start, end, words in sorted(token_edges)]
        position += position_count
    return Lattice(tuple(edges), position, tuple(unknown_words))


def _normalize_character(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Nd":
        return str(int(character))
    if category == "Cf":  # a soft hyphen or joiner is invisible, so it must not split a word
        return ""
    return character if category[0] in "LM" or character in "'.,&%+@" else " "


def _tokenize_chunk(chunk: str, is_known: Callable[[str], bool]) -> list[str]:
    """Tokenize a whitespace-delimited `chunk`, unless the lexicon has it as one word (wi-fi, r2d2)."""
    tokens = tokenize_text(chunk)
    compound = normalize_spelling(chunk).strip('.,;:!?"()')
    if len(tokens) > 1 and compound[0].isalpha() and "." not in compound and is_known(compound):
        return [compound]
    return tokens


def _extract_digits(token: str) -> str:
    """Return the digits of a numeral, or an empty string for any other token."""
    digits = token.replace(",", "")
    return digits if digits.isdigit() else ""


def _generate_token_readings(token: str, english: bool) -> Iterator[Edge]:
    """Yield every candidate reading of `token`, with positions relative to its start."""
    if digits := _extract_digits(token):
        yield Edge(0, len(digits), (digits,))  # a user's lexicon may list numerals
        for index, digit in enumerate(digits):
            yield Edge(index, index + 1, (digit,))
        if english:
            for start, end, words in numerals.generate_digit_readings(digits, has_separators="," in token):
                yield Edge(start, end, tuple(words.split()))
    elif token in SYMBOL_WORDS:
        yield Edge(0, 1, ())
        yield Edge(0, 1, (SYMBOL_WORDS[token] if english else token,))
    else:
        yield Edge(0, 1, (token,))
        if english and token[0].isdigit():
            for conjunction in ("", "and "):
                ordinal = numerals.format_ordinal(int(token[:-2]), conjunction)
                yield Edge(0, 1, tuple(ordinal.split()))
        elif english and _INITIALISM_PATTERN.fullmatch(token):
            yield Edge(0, 1, tuple(token))
