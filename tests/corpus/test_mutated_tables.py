"""Seeded mutations of score, trial and wav.scp files. Each gives correct data or an `InputError`.

The oracles know each file's true layout, and share no code with the readers. VOXKIN_MUTATION_CASES sets the
number of cases in each test.
"""

import os
import random
import re
import tracemalloc
from pathlib import Path

import pytest

from tests.support.watchdog import CpuTimeExceededError, limit_cpu_time
from voxkin import InputError, ReadOptions
from voxkin.corpus.data_dir import read_dataset
from voxkin.corpus.score_files import read_scores
from voxkin.corpus.trial_lists import read_trials
from voxkin.corpus.wav_scp import parse_wav_scp_entry

CASE_COUNT = int(os.environ.get("VOXKIN_MUTATION_CASES", "300"))
CHARACTERS = " \t\n\r\0,;|\"'#.-+_:=019aex\\\u00e9\u0663\u00a0"
FIELDS = ["nan", "inf", "1e999", "-1", "0", "1", "2", "1_0", "0x10", "0.5", "target", "", "x" * 300]
ID_FORMATS = [("id{}/v/e.wav", "id{}/w/t.wav"), ("m{}", "t{}"), ("10{}", "20{}"), ("f{}.wav", "f{}.wav")]
COLUMN_NAMES = {
    "model": "modelid",
    "test": "segmentid",
    "label": "targettype",
    "score": "LLR",
    "side": "side",
}
LABELS = {"target": True, "1": True, "nontarget": False, "non-target": False, "non_target": False, "0": False}


def mutate_text(text, rng):
    index = rng.randrange(len(text) + 1)
    fields = list(re.finditer(r"[^\s,;]+", text))
    if not fields:
        return text
    field = rng.choice(fields)
    lines = text.splitlines(keepends=True)
    line_index = rng.randrange(len(lines))
    return rng.choice(
        [
            text[:index],
            text[:index] + text[index + rng.randint(1, 3) :],
            text[:index] + rng.choice(CHARACTERS) + text[index + rng.randint(0, 1) :],
            text[:index] + rng.choice(CHARACTERS) + text[index + rng.randint(0, 1) :],
            text[: field.start()] + rng.choice(FIELDS) + text[field.end() :],
            text[: field.start()] + rng.choice(fields)[0] + text[field.end() :],
            "".join([*lines[:line_index], *lines[line_index + 1 :]]),
            "".join([*lines[:line_index], rng.choice(lines), *lines[line_index:]]),
        ]
    )


def generate_rows(rng):
    model_format, test_format = rng.choice(ID_FORMATS)
    labels = rng.choice([("nontarget", "target"), ("0", "1")])
    pairs = [(model, test) for model in range(3, 6) for test in range(3, 7)]
    return [
        {
            "model": model_format.format(model),
            "test": test_format.format(test),
            "label": labels[model == test],
            "score": f"{rng.gauss(model == test, 1):.4f}",
            "side": "a",
        }
        for model, test in rng.sample(pairs, rng.randint(8, len(pairs)))
    ]


class Layout:
    def __init__(self, roles, rng, *, keep_id_order):
        self.roles = rng.sample(roles, len(roles))
        self.delimiter = rng.choice(" \t,;")
        self.has_header = rng.random() < 0.3
        self.line_end = rng.choice(["\n", "\r\n", "\n\n"])
        self.prefix = rng.choice(["", "\ufeff", "# notes\n"])
        if keep_id_order:
            id_roles = iter(["model", "test"])
            self.roles = [next(id_roles) if role in ("model", "test") else role for role in self.roles]

    def format_rows(self, rows):
        rows = [COLUMN_NAMES, *rows] if self.has_header else rows
        lines = [self.delimiter.join(row[role] for role in self.roles) + self.line_end for row in rows]
        return self.prefix + "".join(lines)

    def parse_rows(self, text):
        """Return a dictionary for each data row. A line with the wrong number of fields gives None."""
        rows = []
        for line in re.split(r"[\r\n]", text.removeprefix("\ufeff")):
            line = line.strip()
            if not line.strip(',; \t"') or line.startswith("#"):
                continue
            fields = (
                line.split()
                if self.delimiter.isspace()
                else line.rstrip(self.delimiter).split(self.delimiter)
            )
            fields = [field.strip().strip('"').strip() for field in fields]
            rows.append(
                dict(zip(self.roles, fields, strict=True)) if len(fields) == len(self.roles) else None
            )
        return rows


def write_text(path, text):
    path.write_bytes(text.encode())
    return path


def normalize_id(name):
    return re.sub(r"(\.wav)?(:a)?$", "", name.replace('"', ""))


def drop_header_rows(trials):
    """A header whose label column is overwritten with a label is valid both as a header and as a trial."""
    return [trial for trial in trials if trial[:2] != (COLUMN_NAMES["model"], COLUMN_NAMES["test"])]


def parse_score(text):
    is_number = re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", text) and re.search(r"\d", text)
    return float(text.replace(",", ".")) if is_number and len(re.findall("[.,]", text)) < 2 else None


def run_cases(check_case):
    """`check_case(rng, mutation_count)` may raise `InputError` only for a mutated file."""
    accepted_count = 0
    failures = []
    for seed in range(CASE_COUNT):
        mutation_count = [0, 1, 1, 1, 1, 1, 1, 1, 2, 3][seed % 10]
        try:
            with limit_cpu_time():
                check_case(random.Random(seed), mutation_count)
            accepted_count += bool(mutation_count)
        except CpuTimeExceededError:
            pytest.fail(f"seed {seed} exceeded the CPU time limit")
        except InputError as error:
            if not mutation_count or len(str(error)) > 20_000:
                failures.append(f"seed {seed}: {error}")
        except Exception as error:
            failures.append(f"seed {seed}: {error!r:.900}")
    assert not failures, "\n".join([f"{len(failures)} cases failed:", *failures[:40]])
    assert 0.05 * CASE_COUNT < accepted_count < 0.85 * CASE_COUNT


def apply_mutations(text, rng, mutation_count):
    for _ in range(mutation_count):
        text = mutate_text(text, rng)
    return text


def test_read_trials_mutated_file_is_correct_or_refused(tmp_path):
    def check_case(rng, mutation_count):
        roles = ["model", "test", "label", *rng.choice([[], ["side"], ["score"]])]
        layout = Layout(roles, rng, keep_id_order=True)
        text = apply_mutations(layout.format_rows(generate_rows(rng)), rng, mutation_count)
        trials = read_trials(write_text(tmp_path / "trials", text))
        actual = [
            (normalize_id(trials.models[model]), normalize_id(trials.tests[test]), is_target)
            for model, test, is_target in zip(
                trials.model_index, trials.test_index, trials.is_target, strict=True
            )
        ]
        expected = [
            (normalize_id(row["model"]), normalize_id(row["test"]), LABELS[row["label"]])
            for row in layout.parse_rows(text)
            if row and row["label"] in LABELS
        ]
        # With two rows left, a mutated field is half of its column, so the file can have another layout.
        assert drop_header_rows(actual) == drop_header_rows(expected) or len(actual) <= 2, text

    run_cases(check_case)


def test_read_scores_mutated_file_is_correct_or_refused(tmp_path):
    def check_case(rng, mutation_count):
        rows = generate_rows(rng)
        trial_text = "".join(f"{row['model']} {row['test']} {row['label']}\n" for row in rows)
        trials = read_trials(write_text(tmp_path / "trials", trial_text))
        roles = ["model", "test", "score", *rng.choice([[], ["side"], ["label"], ["side", "label"]])]
        # If a file can be on either side of a trial, only the column order tells which side it is on.
        layout = Layout(roles, rng, keep_id_order=rows[0]["model"].startswith("f"))
        text = layout.format_rows(rng.sample(rows, len(rows)))
        text = apply_mutations(text.replace(".wav", rng.choice(["", ".wav"])), rng, mutation_count)
        actual = read_scores(write_text(tmp_path / "scores", text), trials).scores.tolist()
        scores = {
            (normalize_id(row["model"]), normalize_id(row["test"])): parse_score(row["score"])
            for row in layout.parse_rows(text)
            if row
        }
        expected = [scores.get((normalize_id(row["model"]), normalize_id(row["test"]))) for row in rows]
        assert actual == expected, text

    run_cases(check_case)


NUMBER = r"\+?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?"
# The meaning of each option, from the manuals of sph2pipe, SoX and FFmpeg.
OPTION_PATTERN = re.compile(
    rf" (?:remix (?P<channel>\d+)|-c (?P<sphere_channel>\d+)|-map_channel 0\.0\.(?P<channel_index>\d+)"
    rf"|(?:rate|-ar) (?P<rate>{NUMBER})|trim (?P<start>[\d.:e+-]+)(?: (?P<length>=?[\d.:e+-]+))?"
    rf"|-t (?P<sphere_start>{NUMBER})?:(?P<sphere_end>{NUMBER})?)(?= )"
)
CODEC_STAGES = [
    "sox -t wav - -t gsm - | sox -t gsm - -t wav - |",
    "sox -t wav - -e a-law -t wav - |",
    "sox -t wav - -b 8 -t wav - |",
    "ffmpeg -i - -acodec pcm_mulaw -f wav - |",
    "ffmpeg -i pipe:0 -f mp3 pipe:1 |",
]


def generate_pipeline(rng):
    channel = rng.randint(1, 2)
    stages = [
        rng.choice(
            [
                "cat /in.x |",
                "flac -cds /in.x |",
                f"sph2pipe -f wav -p -c {channel} -t 1.5:90 /in.x |",
                f"sox /in.x -t wav - remix {channel} |",
                f"ffmpeg -threads 1 -i /in.x -ar 16000 -map_channel 0.0.{channel - 1} -f wav pipe:1 |",
            ]
        )
    ]
    later_stages = [
        f"sox -t wav - -t wav - trim {rng.randint(0, 3)} {rng.choice(['', '20.5', '=30'])} |",
        "sox -t wav - -t wav - rate 8000 |",
        "ffmpeg -i pipe:0 -ar 11025 -f wav - |",
    ]
    return " ".join(stages + rng.choices(later_stages, k=rng.randint(0, 2)))


def parse_seconds(text):
    seconds = 0
    for part in text.split(":"):
        seconds = 60 * seconds + float(part)
    return seconds


def interpret_pipeline(pipeline):
    """Return the selected channel, the time range and the sample rates."""
    channel, start, end, rates = None, 0, float("inf"), []
    words = re.sub(r"['\"\\]", "", pipeline).replace("|", " | ").split()
    for match in OPTION_PATTERN.finditer(" ".join(words) + " "):
        if match["rate"]:
            rates.append(round(float(match["rate"])))
        elif match["channel_index"]:
            channel = channel or int(match["channel_index"]) + 1
        elif match["channel"] or match["sphere_channel"]:
            channel = channel or int(match["channel"] or match["sphere_channel"])
        else:
            offset = parse_seconds(match["start"] or match["sphere_start"] or "0")
            length = match["length"] or (match["sphere_end"] and "=" + match["sphere_end"])
            if length:
                end = min(end, start + parse_seconds(length.lstrip("=")) + (0 if "=" in length else offset))
            start += offset
    return channel, pytest.approx(start), pytest.approx(end), tuple(rates)


def test_read_dataset_mutated_wav_scp_is_correct_or_refused(tmp_path):
    def check_case(rng, mutation_count):
        pipeline = generate_pipeline(rng)
        if mutation_count and rng.random() < 0.1:
            with pytest.raises(InputError, match="is a codec"):
                parse_wav_scp_entry(f"{pipeline} {rng.choice(CODEC_STAGES)}", ReadOptions())
        text = "u " + apply_mutations(pipeline, rng, mutation_count)
        write_text(tmp_path / "wav.scp", text)
        utterance = next(
            item for item in read_dataset(tmp_path, require_speakers=False).utterances if item.id == "u"
        )
        recording = utterance.recording
        entry = re.split(r"[\r\n]", text)[0][1:].strip()
        if not entry.endswith("|"):  # a path, which is reported when the audio is read
            assert recording.options == ReadOptions(), text
            return
        options = recording.options
        actual = (options.channel, options.start, options.end or float("inf"), recording.resample_rates)
        assert actual == interpret_pipeline(entry), text
        if re.search(r" /in\.x ", entry):
            assert recording.path == Path("/in.x"), text

    run_cases(check_case)


@pytest.mark.parametrize("pattern", ["filename", "1", " ", '"', "a,"], ids=repr)
def test_table_readers_long_repetitive_line_use_bounded_memory(tmp_path, pattern):
    trials = read_trials(write_text(tmp_path / "trials", "m t target\n"))
    filler = pattern * (150_000 // len(pattern))
    path = write_text(tmp_path / "wav.scp", f"{filler}x! {filler}x! {filler}x |\n")
    for read_file in (
        read_trials,
        lambda path: read_scores(path, trials),
        lambda path: read_dataset(path.parent),
    ):
        tracemalloc.start()
        try:
            with limit_cpu_time(), pytest.raises(InputError):
                read_file(path)
            assert tracemalloc.get_traced_memory()[1] < 200 * path.stat().st_size
        finally:
            tracemalloc.stop()
