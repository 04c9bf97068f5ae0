import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from voxkin import InputError
from voxkin.corpus.score_files import read_scores
from voxkin.corpus.trial_lists import read_trials

# model, test, is_target, score
ROWS = [
    ("1001", "a1", True, 2.5),
    ("1001", "b1", False, -1.25),
    ("1002", "b1", True, 0.5),
    ("1002", "a1", False, 1),
]
TRIAL_FORMAT = "{model} {test} {label}"
SCORE_FORMAT = "{model} {test} {score}"


def write_list(path, line_format, header="", rows=ROWS):
    lines = [
        line_format.format(
            model=model,
            test=test,
            flag=int(is_target),
            label="target" if is_target else "nontarget",
            score=score,
            comma_score=str(score).replace(".", ","),
        )
        for model, test, is_target, score in rows
    ]
    path.write_text(header + "\n".join(lines) + "\n")
    return path


@pytest.mark.parametrize(
    ("trial_format", "trial_header", "score_format", "score_header"),
    [
        ("{model} {test} {label}", "", "{model} {test} {score}", ""),
        (
            "{test},{flag},{model}",
            "My trials,,\ntest,label,model\n",
            "{test},{model},{score}",
            "utterance,speaker,score\n",
        ),
        ("{flag} {model} {test}", "", "{score} {model} {test}", ""),
        (
            "{model}\t{test}\ta\t{label}\tY",
            "modelid\tsegmentid\tside\ttargettype\tx\n",
            "{model}\t{test}\ta\t{score}",
            "modelid\tsegmentid\tside\tLLR\n",
        ),
        ("{model},{test},A,{label}", "", "{model},{test},{score}", "model,test,score\n"),
        ('"{model}";"{test}";{flag};', "\ufeff# trials\n\n", "{model};{test};{comma_score}", ""),
        ("{model}, {test}, {label}\r", "", "{model}\t{test}\t{comma_score}\treject\t0.1", ""),
    ],
)
def test_read_scores_in_each_list_format_gives_same_values(
    tmp_path, trial_format, trial_header, score_format, score_header
):
    trials = read_trials(write_list(tmp_path / "trials", trial_format, trial_header))
    assert trials.is_target.tolist() == [True, False, True, False]
    for rows in (ROWS, ROWS[::-1]):
        scores_path = write_list(tmp_path / "scores", score_format, score_header, rows)
        assert read_scores(scores_path, trials).scores.tolist() == [2.5, -1.25, 0.5, 1]


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        (ROWS[:3], "1002 a1 has no score"),
        ([*ROWS, ("1001", "a1", True, 9)], "1001 a1 has two scores"),
        ([*ROWS[:3], ("1002", "a1", False, "nan")], "scores:4: 'nan' is not a finite score"),
        ([*ROWS[:3], ("1002", "", False, 1)], "scores:4: expected 3 fields"),
    ],
)
def test_read_scores_with_invalid_row_names_it(tmp_path, rows, expected_message):
    trials = read_trials(write_list(tmp_path / "trials", TRIAL_FORMAT))
    scores_path = write_list(tmp_path / "scores", SCORE_FORMAT, rows=rows)
    with pytest.raises(InputError, match=expected_message):
        read_scores(scores_path, trials)


def test_read_scores_with_ambiguous_columns_selects_score_column(tmp_path):
    trials = read_trials(write_list(tmp_path / "trials", "wav/{model}/e {test} {label}"))
    assert trials.speakers[0] == ["1001", "1002"]

    scores_path = write_list(tmp_path / "scores", "wav/{model}/e {test} {flag} 9.5")
    assert read_scores(scores_path, trials).scores.tolist() == [9.5] * 4

    write_list(scores_path, "{flag} wav/{model}/e {test} {score}")
    assert read_scores(scores_path, trials).scores[0] == 2.5

    write_list(scores_path, "{score} {label}", rows=ROWS[::-1])
    with pytest.raises(InputError, match="labels are not the trials'"):
        read_scores(scores_path, trials)


def test_read_scores_with_irregular_lines_in_long_file_skips_or_reports_them(tmp_path):
    scores = np.random.default_rng(0).normal(size=150_000)
    rows = [
        (f"m{index % 300}", f"t{index // 300}", index % 7 == 0, score)
        for index, score in enumerate(scores.tolist())
    ]
    trials = read_trials(write_list(tmp_path / "trials", TRIAL_FORMAT, rows=rows))
    scores_path = write_list(tmp_path / "scores", SCORE_FORMAT, rows=rows)
    lines = scores_path.read_text().splitlines()

    scores_path.write_text("\n".join([*lines[:90_000], "", "# a b", *lines[90_000:]]))
    assert_array_equal(read_scores(scores_path, trials).scores, scores)

    scores_path.write_text("\n".join([*lines[:90_000], "a b", "1 c d 2", *lines[90_000:]]))
    with pytest.raises(InputError, match="scores:90001: expected 3 fields"):
        read_scores(scores_path, trials)


def test_report_with_markup_in_names_is_escaped_and_self_contained(run_cli, tmp_path):
    rows = [(model.replace("1001", "<script>"), *fields) for model, *fields in ROWS]
    first_scores = write_list(tmp_path / "_$\\bad{$", SCORE_FORMAT, rows=rows)
    second_scores = write_list(tmp_path / "b", "{model} {test} {flag}.5", rows=rows)
    trials = write_list(tmp_path / "trials", TRIAL_FORMAT, rows=rows)
    output_directory = tmp_path / "out"

    options = ["--also", second_scores, "--out", output_directory, "--plots", "png", "--json"]
    exit_code, stdout, _ = run_cli("report", first_scores, trials, *options)

    assert exit_code == 0
    metrics = json.loads(stdout)
    assert metrics["eer"] == 0.5
    assert metrics["others"]["b"]["eer"] == 0
    html = (output_directory / "report.html").read_text()
    assert "<script>" not in html
    assert "&lt;script&gt;" in html
    assert "http" not in html
    assert html.count("<img") == 4
    assert (output_directory / "det.png").read_bytes().startswith(b"\x89PNG")
