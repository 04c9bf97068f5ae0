"""Pronunciations from the CMU dictionary, and from user lexicons in its format or Kaldi's."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from importlib.metadata import distribution
from pathlib import Path
from typing import TypeAlias

from voxkin.corpus.tables import read_rows
from voxkin.errors import InputError, raise_problems
from voxkin.files import PathLike

Pronunciation: TypeAlias = tuple[str, ...]
LexiconEntries: TypeAlias = Mapping[str, Sequence[Pronunciation]]

_PHONES = (
    "AA AE AH AO AW AY B CH D DH EH ER EY F G HH IH IY JH K L M N NG OW OY P R S SH T TH UH UW V W Y Z ZH"
)
ENGLISH_PHONES = tuple(_PHONES.split())
_APOSTROPHES = str.maketrans(dict.fromkeys("\u2018\u2019\u02bc`\u00b4", "'"))
_VARIANT_SUFFIXES = ("", "(2)", "(3)", "(4)")


def normalize_spelling(text: str) -> str:
    """Return the canonical form in which words are compared: NFKC, case-folded, with ASCII apostrophes."""
    return unicodedata.normalize("NFKC", text.translate(_APOSTROPHES)).casefold()


@lru_cache(maxsize=1 << 14)  # a long transcript repeats its words
def get_english_pronunciations(word: str) -> list[Pronunciation]:
    """Look up a normalized `word` in the CMU dictionary, ignoring diacritics."""
    decomposed = unicodedata.normalize("NFD", word)
    base_word = "".join(character for character in decomposed if not unicodedata.combining(character))
    lines = _load_cmu_dictionary()
    pronunciations = []
    for suffix in _VARIANT_SUFFIXES:
        prefix = f"{base_word}{suffix} "
        index = bisect_left(lines, prefix)
        if index < len(lines) and lines[index].startswith(prefix):
            pronunciations.append(tuple(lines[index].split()[1:]))
    return pronunciations


@cache
def _load_cmu_dictionary() -> list[str]:
    """Return sorted lines for binary search, which load several times faster than a dict."""
    path = distribution("pocketsphinx").locate_file("pocketsphinx/model/en-us/cmudict-en-us.dict")
    return sorted([*Path(str(path)).read_text("utf-8").splitlines(), "z(2) Z EH D"])


def read_lexicon(path: PathLike, *, english: bool) -> dict[str, list[Pronunciation]]:
    """Read lines of `word phone phone ...`. A word may repeat, with or without a suffix such as (2).

    If `english` is true, the phones must be the CMU dictionary's. Case and stress digits are ignored.
    """
    entries: dict[str, list[Pronunciation]] = {}
    problems: list[str] = []
    for row in read_rows(Path(path), "word phones...", problems):
        headword, definition = row.fields
        if headword.startswith(";;;"):  # a comment in the CMU dictionary
            continue
        word = normalize_spelling(re.sub(r"\(\d+\)$", "", headword))
        phones = re.split(r"[\s,;]+", definition.partition(" #")[0].strip())
        if len(phones) > 1 and re.fullmatch(r"\d*\.\d+", phones[0]):  # a probability in Kaldi's lexiconp.txt
            del phones[0]
        if english:
            phones = [phone.upper().rstrip("012") for phone in phones]
            unknown_phones = [phone for phone in phones if phone not in ENGLISH_PHONES]
            if unknown_phones:
                problems.append(
                    f"{row.source_location}: {unknown_phones[0]!r} is not an English phone. "
                    "Use the CMU dictionary's phone set, or train with --set units.english=false."
                )
        pronunciations = entries.setdefault(word, [])
        if tuple(phones) not in pronunciations:
            pronunciations.append(tuple(phones))
    raise_problems(problems)
    if not entries:
        raise InputError(f"{path}: no words. Each line must be 'word phone phone ...'.")
    return entries
