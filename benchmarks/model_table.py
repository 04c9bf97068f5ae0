"""Compare models: `uv run --all-extras benchmarks/model_table.py SPEECH MODEL... [--errors]`.

Prints each model's size, and its time from 3 s of audio to a verdict on one core. A pretrained embedder is
also timed alone, interleaved with its model, and its features are checked against kaldi-native-fbank.
"""

import statistics
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
from harness import PROTOCOLS, build_parser, measure_seconds

sys.path.append(str(Path(__file__).parents[1]))
import voxkin
from tests.support.reference import compute_kaldi_fbank
from voxkin.corpus.protocol import read_protocol
from voxkin.embeddings.backend import EmbeddingBackend, length_normalize
from voxkin.embeddings.onnx import OnnxEmbedder
from voxkin.frontend.analysis import Analysis
from voxkin.progress import ignore_progress
from voxkin.scoring.metrics import equal_error_rate
from voxkin.systems.embedding.config import EmbeddingConfig
from voxkin.systems.embedding.system import EmbeddingSystem
from voxkin.workflows.trials import run_trials


def measure_eer(model, protocol, progress):
    """Return the EER of the model's first subsystem, in percent."""
    protocol = replace(protocol, target_wrong_trials=[])
    results = run_trials(protocol, model, model.compute_trial_measurements, voxkin.Workers(), progress)
    scores = results.trials[:, 0]
    is_target = protocol.trials.is_target
    return 100 * equal_error_rate(scores[is_target], scores[~is_target])


def measure_median_milliseconds(jobs, tests):
    """Time each `job(audio, text)` on every test twice, with the jobs interleaved."""
    times: list[list[float]] = [[] for _ in jobs]
    for audio, text in tests * 2:
        for job_times, job in zip(times, jobs, strict=True):
            job_times.append(1000 * measure_seconds(partial(job, audio, text)))
    return [round(statistics.median(job_times), 1) for job_times in times]


def extract_reference_embedding(embedder, audio):
    return embedder.extract_embedding(compute_kaldi_fbank(audio.samples, embedder.family))


def compute_min_cosine(embedder, speech_directory):
    """Return the lowest cosine between embeddings of Voxkin's features and of kaldi-native-fbank's."""
    recipe = voxkin.load_recipe("embedder", ["features.speech.detect=false"])
    assert isinstance(recipe, EmbeddingConfig)
    zero_mean = np.zeros_like(embedder.extract_embedding(np.zeros((50, 80), np.float32)))
    system = EmbeddingSystem(recipe, embedder, EmbeddingBackend(zero_mean))
    cosines = []
    for name in ("read", "read-phone", "words"):
        for utterance in read_protocol(speech_directory / name).test.utterances[::40]:
            audio = utterance.recording.read().resample(16000)
            expected = extract_reference_embedding(embedder, audio)
            actual = system.extract_probe(Analysis(audio)).weighted_sum
            cosines.append(float(length_normalize(actual) @ length_normalize(expected)))
    return min(cosines)


def print_size_and_speed(model_path, speech_directory, tests):
    model = voxkin.load_model(model_path)
    voiceprint = model.enroll([model.prepare(audio, text) for audio, text in tests[:5]])
    gallery = model.gather([voiceprint])
    jobs = [lambda audio, text: model.judge(model.prepare(audio, text), gallery)]
    if "pretrained" in model.subsystems:
        system = model.subsystems["pretrained"].system
        assert isinstance(system, EmbeddingSystem)
        embedder = system.embedder
        assert isinstance(embedder, OnnxEmbedder)
        jobs.append(lambda audio, _: extract_reference_embedding(embedder, audio))
        print(
            "Minimum cosine with kaldi-native-fbank's features:",
            compute_min_cosine(embedder, speech_directory),
        )
    megabytes = model_path.stat().st_size / 1e6
    print(model_path.name, f"{megabytes:.0f} MB", measure_median_milliseconds(jobs, tests), "ms")


def main():
    parser = build_parser(__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--errors", action="store_true", help="also print the uncalibrated EERs")
    args = parser.parse_args()
    tests = [
        (utterance.recording.read(), utterance.text)
        for utterance in read_protocol(args.speech / "read").test.utterances
        if 2.9 < soundfile.info(utterance.recording.path).duration < 3.1
    ]
    for model_path in args.models:
        print_size_and_speed(model_path, args.speech, tests[:30])
        if args.errors:
            model = voxkin.load_model(model_path)
            eers = {
                name: round(measure_eer(model, args.speech / name, ignore_progress), 2) for name in PROTOCOLS
            }
            print(eers, flush=True)


if __name__ == "__main__":
    main()
