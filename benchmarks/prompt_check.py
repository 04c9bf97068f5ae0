"""Measure the prompt check of a model on correct prompts, replays, and prompts with one word changed.

A protocol's name may end with -10db, which adds noise to its tests. `undecided` counts as a failed prompt.
"""

import logging
import tempfile
from pathlib import Path

from harness import build_parser, print_table
from prompt_trials import (
    CONDITIONS,
    format_error_rates,
    get_corpus,
    load_passphrase_protocol,
    load_prompt_protocol,
    use_numerals,
)

import voxkin
from voxkin.alignment.prompt_check import DEFAULT_THRESHOLD
from voxkin.scoring.metrics import equal_error_rate


def compute_prompt_scores(model, protocol, language: str | None) -> dict[str, list[float]]:
    """Return the prompt scores of `Verifier.verify` by condition."""
    workers = voxkin.Workers()
    with tempfile.TemporaryDirectory() as directory:
        verifier = voxkin.Verifier(model, Path(directory) / "voices.db")

        def score_speaker(model_id: str) -> list[tuple[str, float]]:
            utterances, texts = zip(*protocol.enrollments[model_id], strict=True)
            recordings = [utterance.recording.read() for utterance in utterances]
            verifier.enroll(model_id, recordings, texts, language=language, force=True)
            results = []
            for test in protocol.tests:
                if test.model_id == model_id:
                    audio = protocol.read_test_audio(test)
                    for condition, text in test.prompts:
                        results.append((condition, verifier.verify(model_id, audio, text).prompt_score))
            return results

        scores: dict[str, list[float]] = {}
        for results in workers.map(score_speaker, sorted({test.model_id for test in protocol.tests})):
            for condition, score in results:
                scores.setdefault(condition, []).append(score)
    return scores


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("protocols", nargs="+")
    parser.add_argument("--model", help="by default, the built-in model")
    parser.add_argument("--set", action="append", default=[], help="such as check.method=hmm")
    parser.add_argument("--language", help="enroll with it, which withholds the lexicon")
    parser.add_argument("--phrases", type=Path, help="the output of label_phrases.py, for `german`")
    parser.add_argument("--max-tests", type=int, default=150, help="of each protocol")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    model = voxkin.load_model(args.model, args.set)

    def measure_protocol(name: str) -> list[str]:
        if get_corpus(name) == "german":
            protocol = load_passphrase_protocol(args.speech, name, args.phrases)
        else:
            protocol = load_prompt_protocol(args.speech, name, args.max_tests)
            protocol = use_numerals(protocol) if args.language else protocol
        scores = compute_prompt_scores(model, protocol, args.language)
        eer = equal_error_rate(scores["correct"], scores["replay"])
        return [f"`{name}`", f"{100 * eer:.1f}", *format_error_rates(scores, DEFAULT_THRESHOLD)]

    print_table(["Errors, % (trials)", "EER", *CONDITIONS], map(measure_protocol, args.protocols))


if __name__ == "__main__":
    main()
