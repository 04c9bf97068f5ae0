"""Time `voxkin embed` against sherpa-onnx with the same embedder and cores, and `score` against `embed`.

pip install sherpa-onnx
uv run --all-extras benchmarks/batch_speed.py SPEECH MODEL campplus.onnx

Each time is that of a whole process, with its imports and model loading. sherpa-onnx gets one single-threaded
process for each core, each with a share of the files, and also one process with a thread for each core.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import soundfile
from harness import build_parser, describe_machine, print_table

import voxkin
from voxkin.corpus.data_dir import read_dataset
from voxkin.kernels.executor import count_usable_cores

PAIRS_PER_FILE = 40
SHERPA_SCRIPT = """
import sys
import numpy, sherpa_onnx, soundfile
model, thread_count, output_path, *paths = sys.argv[1:]
config = sherpa_onnx.SpeakerEmbeddingExtractorConfig(model=model, num_threads=int(thread_count))
extractor = sherpa_onnx.SpeakerEmbeddingExtractor(config)
embeddings = []
for path in paths:
    samples, sample_rate = soundfile.read(path, dtype="float32")
    stream = extractor.create_stream()
    stream.accept_waveform(sample_rate, samples)
    stream.input_finished()
    embeddings.append(extractor.compute(stream))
numpy.save(output_path, embeddings)
"""


def write_utterances(speech_directory, output_directory, count):
    """Write `count` utterances of the background set, of mixed lengths, as 16-bit WAV files."""
    utterances = read_dataset(speech_directory / "background").utterances
    output_directory.mkdir()
    paths = []
    for index in np.random.default_rng(0).permutation(len(utterances))[:count]:
        audio = utterances[index].recording.read()
        paths.append(output_directory / f"{len(paths):05d}.wav")
        soundfile.write(paths[-1], audio.samples, audio.rate, "PCM_16")
    return paths


def write_sherpa_model(source_path, output_path, embedding_dim):
    """sherpa-onnx reads the front end's settings from the metadata."""
    model = onnx.load(source_path)
    metadata = {
        "framework": "3d-speaker",
        "language": "English",
        "sample_rate": "16000",
        "output_dim": str(embedding_dim),
        "normalize_samples": "1",
        "feature_normalize_type": "global-mean",
    }
    onnx.helper.set_model_props(model, metadata | {item.key: item.value for item in model.metadata_props})
    onnx.save(model, output_path)


def measure_processes(*commands):
    """Run the Python `commands` at once, and return the wall-clock seconds and the CPU seconds."""
    start_cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    start_time = time.perf_counter()
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([sys.executable, *map(str, command)], **options) for command in commands]
    for process in processes:
        output, _ = process.communicate()
        if process.returncode and "Wrote" not in output:  # a few utterances may be skipped
            raise RuntimeError(output[-3000:])
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_seconds
    return time.perf_counter() - start_time, cpu_seconds


def measure_jobs(args, directory):
    audio_directory = directory / "audio"
    paths = write_utterances(args.speech, audio_directory, args.files)
    durations = [soundfile.info(path).duration for path in paths]
    print(f"{len(paths):,} files of {min(durations):.1f} to {max(durations):.1f} s, {sum(durations):,.0f} s")
    pairs = np.random.default_rng(1).integers(len(paths), size=(PAIRS_PER_FILE * len(paths), 2))
    (directory / "trials").write_text(
        "".join(f"0 {paths[first].name} {paths[second].name}\n" for first, second in pairs)
    )
    voxkin.compare(paths[0], paths[1], args.model)  # compiles the kernels
    voxkin_vectors = voxkin.embed(paths[:5], args.model, raw=True).vectors
    write_sherpa_model(args.embedder, directory / "sherpa.onnx", voxkin_vectors.shape[1])

    core_count = count_usable_cores()
    sherpa = ["-c", SHERPA_SCRIPT, directory / "sherpa.onnx"]
    score_arguments = [
        directory / "trials",
        "--audio-directory",
        audio_directory,
        "--out",
        directory / "scores",
    ]
    jobs = {
        "voxkin embed": [
            ["-m", "voxkin", "embed", audio_directory, "--model", args.model, "--out", directory / "a.npz"]
        ],
        "voxkin score": [["-m", "voxkin", "score", *score_arguments, "--model", args.model]],
        "sherpa-onnx, processes": [
            [*sherpa, 1, directory / f"sherpa{index}", *paths[index::core_count]]
            for index in range(core_count)
        ],
        "sherpa-onnx, threads": [[*sherpa, core_count, directory / "sherpa", *paths]],
    }
    times = {name: measure_processes(*commands) for name, commands in jobs.items()}
    cosines = [
        actual @ expected / np.linalg.norm(actual) / np.linalg.norm(expected)
        for actual, expected in zip(voxkin_vectors, np.load(directory / "sherpa.npy"), strict=False)
    ]
    print(f"Median cosine between the two programs' embeddings of five files: {np.median(cosines):.3f}")
    return times


def main():
    parser = build_parser(__doc__)
    parser.add_argument("model", help="a Voxkin model with the embedder")
    parser.add_argument("embedder", type=Path, help="the ONNX file of a 3D-Speaker model")
    parser.add_argument("--files", type=int, default=1000)
    args = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as directory:
        times = measure_jobs(args, Path(directory))
    rows = ([name, *(f"{value:.1f}" for value in values)] for name, values in times.items())
    print_table(["Program", "Time, s", "CPU time, s"], rows)
    sherpa_seconds = min(seconds for name, (seconds, _) in times.items() if name.startswith("sherpa"))
    embed_seconds = times["voxkin embed"][0]
    print(f"\nembed has {sherpa_seconds / embed_seconds:.2f} times the throughput of sherpa-onnx.")
    print(f"score takes {times['voxkin score'][0] / embed_seconds:.2f} times as long as embed.")


if __name__ == "__main__":
    main()
