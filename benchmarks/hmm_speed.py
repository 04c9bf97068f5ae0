"""Time forced alignment against Kaldi, scoring with a cohort, and the alignment of a long recording."""

import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import soundfile
from harness import (
    build_parser,
    describe_machine,
    measure_best_times,
    print_table,
    run_voxkin,
    write_data_subset,
)
from kaldi import NULL_ARCHIVE, Kaldi, format_diag_gmm

import voxkin
from voxkin.alignment.aligner import Aligner
from voxkin.alignment.vocabulary import SILENCE_STATES, Vocabulary
from voxkin.corpus.archives import write_features
from voxkin.corpus.data_dir import read_dataset
from voxkin.frontend.analysis import Analysis
from voxkin.models.bank import GaussianBank
from voxkin.models.hmm import viterbi
from voxkin.systems.prompted.system import TextPromptedSystem

BEAM = 100  # as in Kaldi's recipes: 10 at an acoustic scale of 0.1
SAMPLE_RATE = 16_000
LONG_RECORDING_SECONDS = 600


def write_kaldi_model(kaldi: Kaldi, aligner: Aligner) -> None:
    """Write the aligner's GMMs as a Kaldi monophone model."""
    vocabulary = aligner.vocabulary
    bank = aligner.hmm.bank
    emitting_states = " ".join(
        f"<State> {index} <PdfClass> {index} <Transition> {index} 0.7 <Transition> {index + 1} 0.3 </State>"
        for index in range(3)
    )
    phone_ids = " ".join(map(str, range(1, len(vocabulary.units) + 2)))
    (kaldi.work_directory / "topo").write_text(
        f"<Topology> <TopologyEntry> <ForPhones> {phone_ids} </ForPhones> {emitting_states} "
        "<State> 3 </State> </TopologyEntry> </Topology>\n"
    )
    kaldi.run_commands(f"gmm-init-mono --binary=false topo {bank.dimensions} flat tree")

    states = list(SILENCE_STATES)
    for unit in vocabulary.units:
        states += vocabulary.get_unit_states(unit)
    gmms = [
        GaussianBank.gmm(np.maximum(bank.weights[state], 1e-20), bank.means[state], bank.variances[state])
        for state in states
    ]
    transition_model = (kaldi.work_directory / "flat").read_text().partition("<DiagGMM>")[0]
    (kaldi.work_directory / "model.txt").write_text(transition_model + "".join(map(format_diag_gmm, gmms)))
    kaldi.run_commands("gmm-copy model.txt model")


def write_kaldi_graphs(kaldi: Kaldi, vocabulary: Vocabulary, transcripts: list[list[str]]) -> None:
    """Compile Kaldi's training graphs, with the same pronunciations and optional silences as Voxkin's."""
    phone_ids = {unit: index for index, unit in enumerate(vocabulary.units, start=2)}  # silence is 1
    words = sorted({word for transcript in transcripts for word in transcript})
    word_ids = {word: index for index, word in enumerate(words, start=1)}
    # Each line is "source destination phone word". State 0 precedes the optional silence, and 1 follows it.
    arcs = ["0 1 0 0", "0 1 1 0"]
    last_state = 1
    for word, word_id in word_ids.items():
        for units in vocabulary.get_pronunciations(word):
            states = [1, *range(last_state + 1, last_state + len(units)), 0]
            last_state += len(units) - 1
            for index, (source, destination) in enumerate(pairwise(states)):
                output_label = word_id if index == 0 else 0
                arcs.append(f"{source} {destination} {phone_ids[units[index]]} {output_label}")
    (kaldi.work_directory / "L.txt").write_text("\n".join([*arcs, "1"]) + "\n")
    transcript_lines = [
        f"{index:05} {' '.join(str(word_ids[word]) for word in transcript)}\n"
        for index, transcript in enumerate(transcripts)
    ]
    (kaldi.work_directory / "words").write_text("".join(transcript_lines))
    kaldi.run_commands(
        "fstcompile L.txt | fstarcsort --sort_type=olabel > L.fst; "
        "compile-train-graphs tree model L.fst ark:words ark:graphs"
    )


def time_alignment(speech_directory: Path, aligner: Aligner, kaldi: Kaldi) -> list[str]:
    """Both implementations start from features and compiled graphs."""
    data_directory = kaldi.work_directory / "data"
    write_data_subset(speech_directory / "background", data_directory, 1800)
    transcripts = []
    inputs = []
    for utterance in read_dataset(data_directory).utterances:
        text = utterance.text or ""
        lattice = aligner.vocabulary.parse_text(text)
        if not lattice.unknown_words:
            transcripts.append([edge.words[0] for edge in lattice.edges])
            features = aligner.config.compute_features(Analysis(utterance.recording.read()))
            inputs.append((features.frames, aligner.build_graph(text).graph))
    matrices = ((f"{index:05}", frames) for index, (frames, _) in enumerate(inputs) if len(frames))
    write_features(matrices, kaldi.work_directory, "kaldi", 0.01)
    write_kaldi_model(kaldi, aligner)
    write_kaldi_graphs(kaldi, aligner.vocabulary, transcripts)

    command = f"gmm-align-compiled --acoustic-scale=0.1 --beam={BEAM / 10} model"
    times = measure_best_times(
        {
            "voxkin": lambda: [viterbi(aligner.hmm, graph, frames, BEAM) for frames, graph in inputs],
            "startup": partial(
                kaldi.run_commands, f"{command} {NULL_ARCHIVE} ark:feats.ark {NULL_ARCHIVE} || true"
            ),
            "kaldi": partial(kaldi.run_commands, f"{command} ark:graphs ark,s,cs:feats.ark {NULL_ARCHIVE}"),
        }
    )
    kaldi_summary = (kaldi.work_directory / "log.0").read_text().splitlines()[-1]
    print(kaldi_summary.partition(") ")[2])
    frame_count = sum(len(frames) for frames, _ in inputs)
    kaldi_seconds = times["kaldi"] - times["startup"]
    model_size = " × ".join(map(str, aligner.hmm.bank.means.shape))
    result = (
        f"{frame_count / times['voxkin']:,.0f} frames/s; "
        f"`gmm-align-compiled` {frame_count / kaldi_seconds:,.0f}: {kaldi_seconds / times['voxkin']:.1f}×"
    )
    return [f"Forced alignment, {model_size}", result]


def time_scoring(speech_directory: Path, model) -> list[str]:
    utterances = read_dataset(speech_directory / "read" / "test").utterances[::3]
    recordings = ((utterance.recording.read(), utterance.text) for utterance in utterances)
    tests = [(audio, text) for audio, text in recordings if 2.8 < audio.duration < 3.2]
    voiceprint = model.enroll([model.prepare(audio, text) for audio, text in tests[:8]])
    gallery = model.gather([voiceprint])

    def verify_all() -> None:
        for audio, text in tests:
            model.judge(model.prepare(audio, text), gallery)

    seconds = measure_best_times({"voxkin": verify_all})["voxkin"]
    cohort_size = model.recipe.norm.speakers
    label = f"3 s of audio to a verdict, with {cohort_size}-speaker state T-norm and the prompt check"
    return [label, f"{1000 * seconds / len(tests):.1f} ms"]


def measure_long_alignment(speech_directory: Path, model_path: Path, work_directory: Path) -> list[str]:
    segments: list[np.ndarray] = []
    transcripts = []
    for utterance in read_dataset(speech_directory / "read" / "enroll").utterances:
        if sum(map(len, segments)) >= LONG_RECORDING_SECONDS * SAMPLE_RATE:
            break
        segments.append(utterance.recording.read().samples)
        transcripts.append(utterance.text or "")
    audio_path = work_directory / "long.wav"
    soundfile.write(audio_path, np.concatenate(segments), SAMPLE_RATE)
    process = run_voxkin("align", audio_path, "--model", model_path, "--text", " ".join(transcripts))

    word_starts = np.array([float(line.split()[2]) for line in process.stdout.splitlines()])
    segment_ends = np.cumsum([len(segment) for segment in segments]) / SAMPLE_RATE
    actual_segments = np.searchsorted(segment_ends, word_starts + 0.02)
    expected_segments = np.repeat(range(len(transcripts)), [len(text.split()) for text in transcripts])
    accuracy = np.mean(actual_segments == expected_segments)
    return [
        "`voxkin align` on 10 minutes",
        f"{process}; {100 * accuracy:.1f} % of words in the correct sentence",
    ]


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("kaldi", type=Path, help="the directory that contains Kaldi's bin/")
    parser.add_argument("model", type=Path, help="a model trained with the recipe 'prompted'")
    args = parser.parse_args()
    speech_directory = args.speech.resolve()
    model = voxkin.load_model(args.model)
    assert isinstance(model.system, TextPromptedSystem)
    print(describe_machine())
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            time_alignment(speech_directory, model.system.aligner, Kaldi(args.kaldi, Path(directory))),
            time_scoring(speech_directory, model),
            measure_long_alignment(speech_directory, args.model, Path(directory)),
        ]
    print_table(["Job", "Result"], rows)


if __name__ == "__main__":
    main()
