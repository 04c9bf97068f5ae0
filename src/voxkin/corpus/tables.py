"""Readers for line-based text tables, in the variants that scripts, editors and spreadsheets write."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from voxkin.corpus.delimiters import detect_delimiter
from voxkin.errors import InputError, raise_problems
from voxkin.files import read_text

BLOCK_CHARACTERS = 1 << 16  # small enough that a block's strings stay in the CPU cache
DELIMITER_SAMPLE_CHARACTERS = 10_000
HEADER_SEARCH_ROWS = 5
MAX_REPORTED_PROBLEMS = 20
MAX_COLUMN_NAME_LENGTH = 64  # bounds the backtracking of `_COLUMN_NAME_PATTERN`
NUMBER_PATTERN = re.compile(
    r"[-+\u2212]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf(inity)?)", re.IGNORECASE | re.ASCII
)

_HEADER_WORDS = (
    "utt|utterance|spk|speaker|model|enroll?(?:ment)?|test|segment|rec|recording|wav|audio|file|path|"
    "filename|label|key|type|gender|sex|start|begin|end|channel|text|transcript|words|id|name|time|"
    "raw|side|target|score|llr|decision|trial|probe|claim(?:ed)?|phones?|word|prompt|value|session|handset|1|2|"
    "cosine|similarity"
)
_COLUMN_NAME_PATTERN = re.compile(rf"(?!\d|target$)(?:(?:{_HEADER_WORDS})[_ -]?)+", re.IGNORECASE)
# The first field of a list, and its delimiter. A tab is plain white space unless the field is quoted.
_LIST_KEY_PATTERN = re.compile(r'(?:"[^"]*"|[^\s,;]*) *([,;])|"[^"]*"(\t)')
# The first field of a trial or score table, and its delimiter. The lookahead excludes a decimal comma.
_TABLE_KEY_PATTERNS = {
    delimiter: re.compile(rf'(?:"[^"]*"|[^\s{delimiter}]*|[A-Za-z_ ]+) *[{delimiter}](?!\d+\s)')
    for delimiter in ";,|"
}


class Row(NamedTuple):
    path: Path
    line_number: int
    fields: list[str]

    @property
    def source_location(self) -> str:
        return f"{self.path}:{self.line_number}"


class Block(NamedTuple):
    """Consecutive rows of a long table, stored by column."""

    path: Path
    header: list[str]  # empty if the table has none
    line_numbers: Sequence[int]
    columns: list[list[str]]

    def get_source_location(self, row_index: int) -> str:
        return f"{self.path}:{self.line_numbers[row_index]}"


def read_rows(path: Path, columns: str, problems: list[str]) -> Iterator[Row]:
    """Yield the rows that match `columns`, and append a message to `problems` for each other row.

    `columns` is a specification such as "utterance recording start end [channel]" or "utterance words...".
    Brackets mark an optional column, and an ellipsis marks a last column that takes the rest of the line.
    Fields are split at white space, or at a comma or semicolon if one follows the first field of every
    line. Blank lines, # comments and a header row are skipped.
    """
    column_names = columns.split()
    max_field_count = len(column_names)
    min_field_count = sum(not name.startswith("[") for name in column_names)
    has_free_text = "..." in column_names[-1]
    id_field_count = max_field_count - 1 if has_free_text else max_field_count
    lines = _extract_content_lines(_read_table_text(path))
    delimiter = detect_delimiter(list(lines.values()), ",;\t", _is_delimited_list_line)
    first_line_number = next(iter(lines), None)
    for line_number, line in lines.items():
        if delimiter:
            fields = _split_csv_line(line, delimiter)
            if has_free_text and len(fields) > max_field_count:
                fields = [field.strip() for field in line.rstrip(delimiter).split(delimiter, id_field_count)]
        else:
            fields = line.split(maxsplit=id_field_count if has_free_text else -1)
        if line_number == first_line_number and _is_list_header(fields, column_names):
            continue
        row = Row(path, line_number, fields)
        if not min_field_count <= len(fields) <= max_field_count or not all(fields):
            problems.append(
                f"{row.source_location}: expected '{columns}', found {line[:80]!r}. Correct the line."
            )
        elif delimiter and any(len(field.split()) > 1 for field in fields[:id_field_count]):
            problems.append(f"{row.source_location}: an id or label contains a space. Remove the space.")
        else:
            yield row


def read_keyed_rows(path: Path, columns: str, problems: list[str]) -> dict[str, Row]:
    """Return the result of `read_rows` by first field. A key may repeat only with the same values."""
    rows: dict[str, Row] = {}
    for row in read_rows(path, columns, problems):
        key = row.fields[0]
        first_row = rows.setdefault(key, row)
        if first_row.fields != row.fields:
            problems.append(
                f"{row.source_location}: {key} is also on line {first_row.line_number}. Keep one of them."
            )
    return rows


def read_blocks(path: Path) -> Iterator[Block]:
    """Read a table that may have millions of rows, all with the same number of fields.

    Fields are split at white space, or at a semicolon, comma or vertical bar if most lines have one.
    """
    text = _read_table_text(path)
    delimiter = _detect_table_delimiter(text)
    header: list[str] = []
    field_count = 0  # unknown until the first row is parsed
    for chunk, line_numbers in _split_into_chunks(text):
        columns = _split_regular_chunk(chunk, len(line_numbers), field_count, delimiter)
        if columns:
            yield Block(path, header, line_numbers, columns)
            continue
        lines = _extract_content_lines(chunk, line_numbers.start)
        rows = {number: _split_table_line(line, delimiter) for number, line in lines.items()}
        if rows and not field_count:
            header, rows = _split_header(rows)
            field_count = len(header) or Counter(map(len, rows.values())).most_common(1)[0][0]
        rows = {number: row for number, row in rows.items() if row != header}
        malformed = [number for number, row in rows.items() if len(row) != field_count or not all(row[:3])]
        problems = [
            f"{path}:{number}: expected {field_count} fields, found {lines[number][:80]!r}. Correct the line."
            for number in malformed[:MAX_REPORTED_PROBLEMS]
        ]
        raise_problems(problems)
        if rows:
            columns = [list(column) for column in zip(*rows.values(), strict=True)]
            yield Block(path, header, list(rows), columns)


def _split_into_chunks(text: str) -> Iterator[tuple[str, range]]:
    """Yield chunks of whole lines, each with the numbers of its newline-terminated lines."""
    start = 0
    line_number = 1
    while start < len(text):
        newline_index = text.find("\n", start + BLOCK_CHARACTERS)
        stop = len(text) if newline_index < 0 else newline_index + 1
        line_count = text.count("\n", start, stop)
        yield text[start:stop], range(line_number, line_number + line_count)
        start = stop
        line_number += line_count


def _split_regular_chunk(
    chunk: str, line_count: int, field_count: int, delimiter: str | None
) -> list[list[str]] | None:
    """The fast path: return the columns of `chunk`, or None if it must be parsed line by line."""
    special_characters = '"# ' if delimiter else '"#'
    if not field_count or any(character in chunk for character in special_characters):
        return None
    # With a NUL token at each line end, one split gives the fields and shows whether all rows are complete.
    tokens = chunk.replace(delimiter or " ", " ").replace("\n", " \0 ").split()
    stride = field_count + 1
    if not tokens or len(tokens) != line_count * stride or tokens[field_count::stride] != ["\0"] * line_count:
        return None
    return [tokens[index::stride] for index in range(field_count)]


def _split_header(rows: dict[int, list[str]]) -> tuple[list[str], dict[int, list[str]]]:
    """Return the header, if any, and the data rows. Rows of other text above a header are a title."""
    last_row = next(reversed(rows.values()))
    for header_number in reversed(list(rows)[:HEADER_SEARCH_ROWS]):
        header = rows[header_number]
        if _is_table_header(header, last_row):
            body = {
                number: row
                for number, row in rows.items()
                if number > header_number or (len(row) == len(header) and any(map(_is_value, row)))
            }
            return header, body
    return [], rows


def _is_table_header(fields: list[str], data_row: list[str]) -> bool:
    """Three known names suffice, since a NIST key has further columns that differ each year."""
    name_count = sum(map(_is_column_name, fields))
    # "target" is a label, unless it is above a column of 0 and 1.
    pairs = zip(fields, data_row, strict=False)
    name_count += sum(field.lower() == "target" and value in ("0", "1") for field, value in pairs)
    return (
        bool(fields) and name_count >= min(len(fields), 3) and not any(map(NUMBER_PATTERN.fullmatch, fields))
    )


def _is_value(field: str) -> bool:
    return field.lower().endswith("target") or NUMBER_PATTERN.fullmatch(field) is not None


def _detect_table_delimiter(text: str) -> str | None:
    sample = text
    if len(text) > DELIMITER_SAMPLE_CHARACTERS:
        sample = text[: text.rfind("\n", 0, DELIMITER_SAMPLE_CHARACTERS) + 1]
    lines = list(_extract_content_lines(sample).values())
    # One column of numbers with decimal commas is not two columns.
    is_numeric = all(re.fullmatch(r"-?\d+(,\d+)?", line) for line in lines[1:])
    if is_numeric and any(len(line) > 6 for line in lines):
        return None
    return detect_delimiter(lines, ";,|", _is_delimited_table_line, require_all_lines=False)


def _is_delimited_list_line(line: str, delimiter: str) -> bool:
    match = _LIST_KEY_PATTERN.match(line)
    return match is not None and delimiter in match.groups()


def _is_delimited_table_line(line: str, delimiter: str) -> bool:
    return _TABLE_KEY_PATTERNS[delimiter].match(line) is not None


def _split_csv_line(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line.rstrip(delimiter)], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # a field exceeds the module's size limit, and the caller reports the line
        return []
    return [cell.strip() for cell in cells]


def _split_table_line(line: str, delimiter: str | None) -> list[str]:
    if delimiter:
        return _split_csv_line(line, delimiter)
    # The column names of a tab-separated header may contain spaces.
    is_tabbed_header = "\t" in line and " " in line and _are_column_names(line.split("\t"))
    fields = line.split("\t") if is_tabbed_header else line.split()
    return [field.strip('"') for field in fields]


def _are_column_names(fields: list[str]) -> bool:
    return all(map(_is_column_name, fields))


def _is_column_name(field: str) -> bool:
    return len(field) <= MAX_COLUMN_NAME_LENGTH and _COLUMN_NAME_PATTERN.fullmatch(field) is not None


def _is_list_header(fields: list[str], column_names: list[str]) -> bool:
    expected_names = {name.strip("[].") for name in column_names}
    other_fields = [field for field in fields if field.lower() not in expected_names]
    return len(fields) > 1 and _are_column_names(other_fields)


def _read_table_text(path: Path) -> str:
    text = read_text(path)
    if "\0" in text:  # UTF-16 without a byte order mark
        raise InputError(f"{path}: not UTF-8 text. Save it as UTF-8.")
    return text


def _extract_content_lines(text: str, first_line_number: int = 1) -> dict[int, str]:
    """Return the stripped lines that are neither blank nor comments, by line number."""
    lines = enumerate(map(str.strip, text.split("\n")), first_line_number)
    return {
        number: line for number, line in lines if line.strip(',; \t"') and not line.startswith(("#", "sep="))
    }
