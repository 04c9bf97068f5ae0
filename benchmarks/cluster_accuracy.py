"""Measure how often `voxkin cluster` merges different speakers, and splits one, as the file count grows.

uv run --all-extras benchmarks/cluster_accuracy.py SPEECH [--model MODEL] [PROTOCOL...]
"""

from collections import Counter

import numpy as np
from harness import build_parser, print_table

import voxkin
from voxkin.corpus.data_dir import read_dataset


def measure_clustering(utterances, model):
    speakers = {str(item.recording.path): item.speaker for item in utterances}
    clusters = voxkin.cluster(list(speakers), model).clusters
    counts = [Counter(speakers[name] for name in names) for names in clusters]
    file_count = sum(map(len, clusters))
    misplaced_count = sum(count.total() - max(count.values()) for count in counts)
    speaker_ids = {speaker for count in counts for speaker in count}
    grouped_count = sum(max(count[speaker] for count in counts) for speaker in speaker_ids)
    percentages = [f"{100 * value / file_count:.1f}" for value in (misplaced_count, grouped_count)]
    return [file_count, len(speaker_ids), len(clusters), *percentages]


def main():
    parser = build_parser(__doc__)
    parser.add_argument("protocols", nargs="*", default=["read", "calls", "german"])
    parser.add_argument("--model")
    parser.add_argument("--counts", type=int, nargs="+", default=[25, 100, 300])
    args = parser.parse_args()

    def generate_rows():
        for name in args.protocols:
            utterances = read_dataset(args.speech / name / "test").utterances
            order = np.random.default_rng(0).permutation(len(utterances))
            for count in args.counts:
                yield [name, *measure_clustering([utterances[index] for index in order[:count]], args.model)]

    header = ["Protocol", "Files", "Speakers", "Clusters", "Files in another speaker's cluster, %"]
    print_table([*header, "Files in their speaker's largest cluster, %"], generate_rows())


if __name__ == "__main__":
    main()
