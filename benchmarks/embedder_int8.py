"""Measure what int8 quantization costs: a bare embedder's EER with cosine scores, in float32 and in int8.

uv run --all-extras benchmarks/embedder_int8.py SPEECH campplus.onnx [PROTOCOL...]
"""

from collections import defaultdict

import numpy as np
from harness import build_parser, print_table

import voxkin
from voxkin.corpus.loading import map_audio
from voxkin.corpus.protocol import read_protocol
from voxkin.embeddings.backend import length_normalize
from voxkin.embeddings.onnx import fetch_embedder
from voxkin.embeddings.onnx_optimization import optimize_embedder
from voxkin.frontend.features import extract_features
from voxkin.progress import ignore_progress
from voxkin.scoring.metrics import equal_error_rate


def measure_eers(protocol_directory, embedders, config):
    """Return the EER of each of `embedders`, in percent."""

    def embed_utterance(_utterance, audio):
        frames = extract_features(audio, config)
        frames = frames if len(frames) else np.zeros((1, config.dimensions), np.float32)
        return len(frames) * length_normalize(
            np.array([item.extract_embedding(frames) for item in embedders])
        )

    def embed_dataset(dataset):
        return map_audio(embed_utterance, dataset.utterances, voxkin.Workers(), ignore_progress, "")

    protocol = read_protocol(protocol_directory)
    trials = protocol.trials
    enrollments = defaultdict(float)
    for utterance, vectors in embed_dataset(protocol.enroll):
        enrollments[utterance.speaker] += vectors
    tests = {utterance.id: vectors for utterance, vectors in embed_dataset(protocol.test)}
    model_vectors = length_normalize(np.array([enrollments[name] for name in trials.models]))
    test_vectors = length_normalize(np.array([tests[name] for name in trials.tests]))
    scores = np.einsum("med,ted->emt", model_vectors, test_vectors)[:, trials.model_index, trials.test_index]
    return [100 * equal_error_rate(row[trials.is_target], row[~trials.is_target]) for row in scores]


def main():
    parser = build_parser(__doc__)
    parser.add_argument("embedder", help="an ONNX file")
    parser.add_argument("protocols", nargs="*", default=["german", "calls", "read"])
    args = parser.parse_args()
    recipe_config = voxkin.load_recipe("embedder").features
    exported = fetch_embedder(args.embedder, "auto")
    embedders = [optimize_embedder(exported, recipe_config, use_int8) for use_int8 in (False, True)]
    config = exported.get_feature_config(recipe_config)
    rows = (
        [name, *(f"{eer:.2f}" for eer in measure_eers(args.speech / name, embedders, config))]
        for name in args.protocols
    )
    print_table(["Protocol", "EER in float32, %", "EER in int8, %"], rows)


if __name__ == "__main__":
    main()
