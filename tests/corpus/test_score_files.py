"""Score and trial files in the layouts that other toolkits write."""

from itertools import permutations

import pytest

from voxkin import InputError, report
from voxkin.corpus.score_files import read_scores
from voxkin.corpus.trial_lists import read_trials

# At a threshold of 0.5, one of four targets and one of four non-targets is an error.
LABELS = [1, 1, 1, 1, 0, 0, 0, 0]
SCORES = [0.9, 0.8, 0.7, 0.3, 0.6, 0.2, 0.1, -0.05]
HEADERS = {"{model}": "modelid", "{test}": "segmentid", "{test}.sph": "segmentid", "a": "side"}
HEADERS |= {"{label}": "targettype", "{score}": "LLR", "Y": "source_type_match"}
KALDI_TRIALS = "{model} {test} {label}"
VOXCELEB_TRIALS = "{flag} {model}.wav {test}.wav"
LAYOUTS = {
    "kaldi": (KALDI_TRIALS, "{model} {test} {score}"),
    "kaldi-compute-eer": (KALDI_TRIALS, "{score} {label}"),
    "speechbrain": (VOXCELEB_TRIALS, "{model} {test} {flag} {score:f}"),
    "wespeaker": ("{model}.wav {test}.wav {label}", "{model}.wav {test}.wav {score:.5f} {label}"),
    "3d-speaker": ("{model}.wav {test}.wav {label}", "{model}.wav {test}.wav {label} {score:.5f}"),
    "3d-speaker-binary": ("{model} {test} {flag}", "{model} {test} {flag} {score:.5f}"),
    "voxceleb-trainer": (VOXCELEB_TRIALS, "{score:.4f} {model}.wav {test}.wav"),
    "nist": ("{model} {test} a {label} Y", "{model} {test}.sph a {score}"),
}


def write_table(path, line_format, header="", id_formats=("id{}/e", "id{}/t")):
    lines = [
        line_format.format(
            model=id_formats[0].format(index // 2),
            test=id_formats[1].format(index),
            flag=flag,
            label="target" if flag else "nontarget",
            score=score,
        )
        for index, (flag, score) in enumerate(zip(LABELS, SCORES, strict=True))
    ]
    path.write_text(header + "\n".join(lines) + "\n")
    return path


def write_permutation(path, fields, has_header):
    if not has_header:
        return write_table(path, " ".join(fields))
    return write_table(path, "\t".join(fields), "\t".join(HEADERS[field] for field in fields) + "\n")


@pytest.mark.parametrize("toolkit", LAYOUTS)
def test_read_scores_every_column_order_gives_same_values(tmp_path, toolkit):
    trial_format, score_format = LAYOUTS[toolkit]
    has_header = toolkit == "nist"
    for trial_fields in permutations(trial_format.split()):
        trials = read_trials(write_permutation(tmp_path / "trials", trial_fields, has_header))
        assert trials.is_target.tolist() == LABELS
        score_orders = list(permutations(score_format.split()))
        for score_fields in score_orders[:: 7 if has_header else 1]:
            path = write_permutation(tmp_path / "scores", score_fields, has_header)
            assert read_scores(path, trials).scores.tolist() == SCORES


def test_report_speechbrain_scores_give_true_eer(tmp_path):
    trials, scores = map(write_table, (tmp_path / "trials", tmp_path / "scores"), LAYOUTS["speechbrain"])
    assert report(scores, trials, tmp_path / "output").eer == pytest.approx(0.25)


@pytest.mark.parametrize(
    "score_format",
    [
        "{model} {test} {score} {label} 21.5 19.5 0.31 0.29",
        "{model} {test} {score} reject -0.5",
        "{flag} {test} {model} {score}",
    ],
)
@pytest.mark.parametrize("id_formats", [("m{}", "t{}"), ("{}", "{}")])
def test_read_scores_other_numeric_columns_are_not_the_score(tmp_path, score_format, id_formats):
    trials = read_trials(write_table(tmp_path / "trials", KALDI_TRIALS, id_formats=id_formats))
    path = write_table(tmp_path / "scores", score_format, id_formats=id_formats)
    assert read_scores(path, trials).scores.tolist() == SCORES


@pytest.mark.parametrize(
    ("trial_format", "score_format", "message"),
    [
        (KALDI_TRIALS, "{model} {test} 3.5 {score}", "columns 3 and 4 could be the score"),
        (KALDI_TRIALS, "{model} {test} {flag}.0 {score}", "columns 3 and 4 could be the score"),
        (KALDI_TRIALS, "{flag} {model} {test}", "column 1 has the trial labels"),
        (KALDI_TRIALS, "{model} {test} {label}", "no column holds scores"),
        (KALDI_TRIALS, "{model} {test} 1_0", "no column holds scores"),
        (KALDI_TRIALS, "x/{model} x/{test} {score}", "no row matches a trial.*'x/id0/e x/id0/t'"),
        (KALDI_TRIALS, "{model} {test}.wav {score}\n{model} {test}.flac 7", "has two scores"),
        ("{flag} {model} {test} 1", "", "columns 1 and 4 could be the label"),
        ("{model} a {test} {label}\n" * 2 + "{model} c {test} {label}", "", "trials:3: 'c' is not a side"),
        ("{model} {test} {score}", "", "no column holds trial labels"),
        (
            "{model} {test} a {label}\n{model} {test} b {label}",
            "{model} {test} {score}",
            "could be id0/t:a or",
        ),
    ],
)
def test_read_scores_ambiguous_files_name_the_ambiguity(tmp_path, trial_format, score_format, message):
    scores_path = write_table(tmp_path / "scores", score_format)
    with pytest.raises(InputError, match=message):
        read_scores(scores_path, read_trials(write_table(tmp_path / "trials", trial_format)))


def test_read_scores_both_directions_scored_keeps_column_order(tmp_path):
    trials = read_trials(write_table(tmp_path / "trials", KALDI_TRIALS))
    path = write_table(tmp_path / "scores", "{test} {model} 9.5\n{model} {test} {score}")
    assert read_scores(path, trials).scores.tolist() == SCORES


def test_read_scores_first_rows_outside_trial_list_are_ignored(tmp_path):
    trials = read_trials(write_table(tmp_path / "trials", KALDI_TRIALS))
    other_rows = "".join(f"0.5 1 m{index} t{index}\n" for index in range(1500))
    path = write_table(tmp_path / "scores", "{score} {flag} {model} {test}", other_rows)
    assert read_scores(path, trials).scores.tolist() == SCORES


@pytest.mark.parametrize("header", ["model,test,target", "identity,test,label,score"])
def test_read_trials_partly_known_header_keeps_model_and_test(tmp_path, header):
    line_format = "{model},{test},{flag}" + ",{score}" * ("score" in header)
    trials = read_trials(write_table(tmp_path / "trials", line_format, header + "\n"))
    assert (trials.models[0], trials.tests[0], len(trials)) == ("id0/e", "id0/t", len(LABELS))


@pytest.mark.parametrize("labels", [("0.0", "1.0"), ("-1", "+1"), ("0,00", "1e0"), ("1", "0")])
def test_read_scores_only_numeric_column_has_labels_raises(tmp_path, labels):
    trials = read_trials(write_table(tmp_path / "trials", KALDI_TRIALS))
    path = write_table(tmp_path / "scores", KALDI_TRIALS)
    path.write_text(path.read_text().replace("nontarget", labels[0]).replace("target", labels[1]))
    with pytest.raises(InputError, match="column 3 has the trial labels"):
        read_scores(path, trials)


@pytest.mark.parametrize("header", ["enroll test similarity duration", "model test Cosine_Similarity end"])
def test_read_scores_similarity_header_selects_score_column(tmp_path, header):
    trials = read_trials(write_table(tmp_path / "trials", KALDI_TRIALS))
    path = write_table(tmp_path / "scores", "{model} {test} {score} 3.5", header + "\n")
    assert read_scores(path, trials).scores.tolist() == SCORES


@pytest.mark.parametrize(
    ("line_format", "test_id"),
    [("{model} f {test} {label}", "id0/t"), ("{model} Male {test} a {label}", "id0/t:a")],
)
def test_read_trials_gender_column_before_segment_is_ignored(tmp_path, line_format, test_id):
    trials = read_trials(write_table(tmp_path / "trials", line_format))
    assert (trials.models[0], trials.tests[0], trials.is_target.tolist()) == ("id0/e", test_id, LABELS)
