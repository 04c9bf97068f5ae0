"""The report's thresholds, operating point and error analysis."""

import base64
import re
from dataclasses import replace
from html import unescape

import numpy as np
import pytest
from scipy.special import ndtr

import voxkin
from voxkin.frontend.quality import Quality
from voxkin.inference.bandwidth import count_narrowband_sides
from voxkin.reporting.error_causes import ErrorCauses, add_error_cause_tables
from voxkin.reporting.page import HtmlPage
from voxkin.reporting.plots import DetMarker, plot_det_curves
from voxkin.scoring.breakdown import GroupErrors
from voxkin.scoring.metrics import DEFAULT_COSTS, ErrorCurve
from voxkin.scoring.operating_points import find_operating_points
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY, DEMO_PROMPT
from voxkin.workflows.error_analysis import VERDICT_DTYPE, compute_condition_errors


def read_table_rows(output_directory):
    """Return the cells of each table row of the report, by the row's first cell."""
    html = (output_directory / "report.html").read_text()
    rows = [re.findall("<td>(.*?)</td>", row) for row in re.findall("<tr>(<td>.*?)</tr>", html)]
    return {unescape(label): cells for label, *cells in reversed(rows)}


def read_plot_text(output_directory):
    html = (output_directory / "report.html").read_text()
    return "".join(base64.b64decode(image).decode() for image in re.findall('base64,(.*?)"', html))


@pytest.mark.parametrize("seed", range(20))
def test_operating_points_at_any_scale_match_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    scale = 10.0 ** rng.integers(-8, 8)
    offset = rng.choice([0, 1e6])
    decimal_count = rng.choice([0, 1, 12])  # few decimals give ties
    targets = scale * (offset + rng.normal(rng.uniform(-1, 6), 1, 50).round(decimal_count))
    nontargets = scale * (offset + rng.normal(0, 1, 1200).round(decimal_count))
    candidates = np.r_[targets, nontargets, np.inf][:, None]
    all_fars = (nontargets >= candidates).mean(axis=1)
    all_frrs = (targets < candidates).mean(axis=1)

    points = find_operating_points(ErrorCurve(targets, nontargets), DEFAULT_COSTS)

    assert [point.target_far for point in points] == [None, None, 0.1, 0.05, 0.01, 0.001]
    for point in points:
        assert np.isfinite(point.threshold)
        assert point.false_accept_rate == pytest.approx(np.mean(nontargets >= point.threshold))
        assert point.false_reject_rate == pytest.approx(np.mean(targets < point.threshold))
    for point in points[2:]:
        assert np.mean(nontargets >= point.threshold) <= point.target_far
        assert point.false_reject_rate == pytest.approx(all_frrs[all_fars <= point.target_far].min())
    min_dcf = DEFAULT_COSTS.compute_dcf(points[1].false_accept_rate, points[1].false_reject_rate)
    assert min_dcf == pytest.approx(DEFAULT_COSTS.compute_dcf(all_fars, all_frrs).min())


@pytest.mark.parametrize(("rates", "expected_position"), [((0.02, 0.1), (0.02, 0.1)), ((0, 1), (0.005, 0.6))])
def test_det_marker_is_at_its_rates_or_on_the_edge(rates, expected_position):
    curve = ErrorCurve([1, 3], [0, 2])
    figure = plot_det_curves({"a": curve}, markers={"a": DetMarker(*rates, "label")})
    [marker] = [line for line in figure.axes[0].lines if line.get_marker() == "o"]
    assert ndtr(marker.get_xydata()[0]) == pytest.approx(expected_position)


def test_report_of_score_file_states_thresholds_and_marks_eer(tmp_path):
    rows = [(f"n{score}", "nontarget", score) for score in range(200)]
    rows += [(f"t{score}", "target", score + 0.5) for score in range(180, 380)]
    (tmp_path / "trials").write_text("".join(f"m {test} {label}\n" for test, label, _ in rows))
    (tmp_path / "scores").write_text("".join(f"m {test} {score}\n" for test, _, score in rows))

    voxkin.report(tmp_path / "scores", tmp_path / "trials", tmp_path)

    table = read_table_rows(tmp_path)
    assert table["scores"] == ["190.0 (at the EER)", "5.00 % (10 of 200)", "5.00 % (10 of 200)"]
    assert table["FAR 1 % (imprecise)"] == ["197.2", "1.00 % (2 of 200)", "8.50 % (17 of 200)"]
    assert table["FAR 0.1 %"][:2] == ["none", "needs 1,000 non-target trials"]
    plot_text = read_plot_text(tmp_path)
    assert "EER threshold: FAR 5.00 %, FRR 5.00 %" in plot_text
    assert "Threshold 190" in plot_text


def test_condition_errors_count_each_trial_in_its_range():
    clean = Quality(speech_seconds=4, snr_db=30, is_wideband=True, clipped_fraction=0)
    telephone = replace(clean, speech_seconds=1.9, snr_db=9, is_wideband=False)
    silent = replace(telephone, speech_seconds=0, snr_db=0)
    # test quality, wideband seconds of a 20 s enrollment, is_target, score
    rows = [(clean, 20, True, 5), (clean, 20, False, -5), (telephone, 20, True, -1), (telephone, 0, False, 1)]
    rows.append((silent, 20, True, 0))
    trials = np.zeros(len(rows), VERDICT_DTYPE)
    trials["test_seconds"] = [row[0].speech_seconds for row in rows]
    trials["test_snr_db"] = [row[0].snr_db for row in rows]
    trials["enrollment_seconds"] = 20
    trials["narrowband_sides"] = [count_narrowband_sides(row[0], 20, row[1]) for row in rows]
    is_target = np.array([row[2] for row in rows])
    scores = np.array([row[3] for row in rows], float)

    conditions = compute_condition_errors(trials, scores, is_target, scores > 0)

    all_correct = GroupErrors(1, 1, 0, 0, 0)
    all_wrong = GroupErrors(1, 1, 1, 1, 1)
    false_reject = GroupErrors(1, 0, None, None, 1)
    assert conditions["test_seconds"] == {
        "under 1 s": false_reject,
        "1 to 2 s": all_wrong,
        "4 to 8 s": all_correct,
    }
    assert list(conditions["enrollment_seconds"]) == ["15 to 30 s"]
    assert conditions["test_snr_db"] == {
        "under 10 dB": all_wrong,
        "30 dB or more": all_correct,
        "no speech": false_reject,
    }
    assert conditions["bandwidth"] == {
        "both wideband": all_correct,
        "one narrowband": false_reject,
        "both narrowband": GroupErrors(0, 1, None, 1, None),
        "no speech": false_reject,
    }


def test_evaluate_report_states_threshold_and_separates_prompt_from_voice(tmp_path, wideband_enrollment_only):
    speakers = {
        "enroll": {"enrol-1": "a", "enrol-2": "a", "enrol-3": "a"},
        "test": {"owner": "a", "replay": "a", "impostor": "b"},
    }
    for directory_name, utterances in speakers.items():
        directory = tmp_path / directory_name
        directory.mkdir()
        wav_lines = [f"{name} {DEMO_AUDIO_DIRECTORY / name}.opus\n" for name in utterances]
        (directory / "wav.scp").write_text("".join(wav_lines))
        (directory / "utt2spk").write_text(
            "".join(f"{name} {speaker}\n" for name, speaker in utterances.items())
        )
    (tmp_path / "test" / "text").write_text("".join(f"{name} {DEMO_PROMPT}\n" for name in speakers["test"]))
    (tmp_path / "trials").write_text("a owner target\na replay target\na impostor nontarget\n")

    evaluation = voxkin.evaluate(tmp_path, None, tmp_path / "output")

    assert evaluation.verdict_counts["target"] == {"accept": {"match": 1}, "reject": {"prompt_mismatch": 1}}
    table = read_table_rows(tmp_path / "output")
    assert table["Rejected by the prompt"] == ["50.00 % (1 of 2)", "0.00 % (0 of 1)"]
    assert table["Rejected by the voice"] == ["0.00 % (0 of 2)", "100.00 % (1 of 1)"]
    assert table["In force"] == [f"{evaluation.threshold:.3f}", "0.00 % (0 of 1)", "0.00 % (0 of 2)"]
    bandwidth_row = table["Bandwidth of test and enrollment"]
    assert bandwidth_row == ["both wideband", "0.00 % (0 of 1)", "50.00 % (1 of 2)", "too few trials"]
    assert {"Test speech duration", "Test SNR"} <= table.keys()
    assert "Decisions: FAR 0.00 %, FRR 50.00 %" in read_plot_text(tmp_path / "output")


def test_condition_table_with_few_trials_omits_eer():
    groups = {"short": GroupErrors(1, 400, 0.0, 0.5, 1.0), "long": GroupErrors(30, 400, 0.125, 0.5, 1.0)}
    page = HtmlPage("Report")
    add_error_cause_tables(page, ErrorCauses({}, {"test_seconds": groups}, has_prompts=False))
    last_cells = re.findall(r"<td>([^<]*)</td></tr>", page.render_html().decode())
    assert last_cells[-2:] == ["too few trials", "12.50 %"]
