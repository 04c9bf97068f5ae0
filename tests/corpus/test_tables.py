import pytest

from voxkin import InputError
from voxkin.corpus.delimiters import detect_delimiter
from voxkin.corpus.tables import read_keyed_rows
from voxkin.errors import raise_problems


def read_table(path, columns):
    problems = []
    rows = read_keyed_rows(path, columns, problems)
    raise_problems(problems)
    return rows


@pytest.mark.parametrize(
    "text",
    [
        "a one, two\nb three\n",
        "\ufeffb\tthree\r\n\r\n  a\t one, two  \r\n",
        "a one, two\rb three",
        "# a note\nutt_id words\na one, two\nb three\nb three\n",
        'Utterance,Text\na,"one, two"\n,\nb,three\n',
        "a;one, two;\nb; three;\n",
        '"a"\t"one, two"\n"b"\t"three"\n',
        "a, one, two\nb, three\n",
    ],
)
def test_read_keyed_rows_any_dialect_gives_same_rows(text, tmp_path):
    (tmp_path / "text").write_bytes(text.encode())
    rows = read_table(tmp_path / "text", "utterance words...")
    assert {key: row.fields[1] for key, row in rows.items()} == {"a": "one, two", "b": "three"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a x\n\nb\n", "list:3: expected 'utterance speaker'"),
        (b"a x\na y\n", "list:2: a is also on line 1"),
        ("a x\n".encode("utf-16"), "Save it as UTF-8"),
        ("a x\n".encode("utf-16-le"), "Save it as UTF-8"),
    ],
)
def test_read_keyed_rows_invalid_content_reports_location(content, message, tmp_path):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "list", "utterance speaker")


@pytest.mark.parametrize(
    ("lines", "require_all_lines", "expected"),
    [
        ([], True, None),
        (["a;b,c", "d;e,f"], True, ";"),
        (["a,b", "c,d", "e f"], True, None),
        (["a,b", "c,d", "e f"], False, ","),
        (["a,b", "e f"], False, None),
    ],
)
def test_detect_delimiter_returns_first_candidate_with_enough_lines(lines, require_all_lines, expected):
    assert detect_delimiter(lines, ";,", str.__contains__, require_all_lines=require_all_lines) == expected
