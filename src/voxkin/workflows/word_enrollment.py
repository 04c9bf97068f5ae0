"""The part of an enrollment that learns a speaker's words, for prompts in the speaker's own language."""

import logging
import re
from collections.abc import Collection, Mapping

from voxkin.alignment.prompt_check import MIN_WORD_CONFIDENCE, PromptCheck
from voxkin.alignment.word_models import WordModels, split_words
from voxkin.alignment.word_training import train_words
from voxkin.checks.base import PromptMatch
from voxkin.checks.prompt import is_transcript_mismatch
from voxkin.errors import InputError, TextMismatchError, raise_problems
from voxkin.workflows.enrollment_validation import TRANSCRIPT_MISMATCH_MESSAGE, EnrollmentUtterance

LANGUAGE_PATTERN = re.compile(r"[a-z]{2,20}(-[a-z0-9]{1,8}){0,4}")
MIN_CONFLICTING_WORDS = 3  # models from a single recording can miss one or two correct words
REENROLLMENT_ADVICE = "If an earlier enrollment had a wrong text, delete the speaker and enroll again."

logger = logging.getLogger(__name__)


def update_word_models(
    previous: WordModels | None,
    language: str | None,
    utterances: Mapping[str, EnrollmentUtterance],
    enrolled_digests: Collection[str],
    *,
    force: bool,
) -> WordModels | None:
    """Return the speaker's word models with the texts of `utterances`, which are keyed by digest.

    The result is None for a speaker who has no language, and is `previous` itself if nothing is added.
    """
    models = _select_word_models(previous, language, force=force)
    if models is None:
        return None
    examples = []
    for digest, (label, probe) in utterances.items():
        if not probe.text:
            continue
        if digest in enrolled_digests and _has_all_words(models, probe.text):
            logger.warning(
                "%s is already enrolled, so it is ignored, and so is its text. %s", label, REENROLLMENT_ADVICE
            )
        else:
            examples.append((label, probe.analysis, probe.text))
    if not examples:
        return models

    training = train_words(models, examples)
    if force:
        return training.models
    problems = []
    for index, (label, analysis, text) in enumerate(examples):
        # Models that have learned from a recording match its text, whether or not that is correct.
        is_known_text = _has_all_words(models, text)
        reference = models if is_known_text else training.build_held_out_models(index)
        result = reference.check_prompt(analysis, text)
        if conflicting_words := _find_conflicting_words(result, training.shared_words, text):
            problems.append(
                f"{label}: transcript mismatch: these words differ from the speaker's other recordings of "
                f"them: {' '.join(conflicting_words)}. Check each text and the order of the texts, or pass "
                f"force=True (--force). {REENROLLMENT_ADVICE if models.state_sums else ''}".rstrip()
            )
            continue
        if not is_known_text:
            result = training.models.check_prompt(analysis, text)
        if is_transcript_mismatch(PromptMatch(result)):
            problems.append(f"{label}: {TRANSCRIPT_MISMATCH_MESSAGE}")
    raise_problems(problems, TextMismatchError)
    return training.models


def _has_all_words(models: WordModels, text: str) -> bool:
    return models.state_sums.keys() >= set(split_words(text))


def _find_conflicting_words(result: PromptCheck, shared_words: Collection[str], text: str) -> list[str]:
    """Return the `shared_words` of `text` that mismatch, if most of them do, and otherwise none."""
    checks = [check for check in result.words if check.word in shared_words]
    words = [check.word for check in checks if check.match is not None and check.match < MIN_WORD_CONFIDENCE]
    min_count = min(MIN_CONFLICTING_WORDS, len(split_words(text)))
    return words if len(words) >= min_count and 2 * len(words) > len(checks) else []


def _select_word_models(
    previous: WordModels | None, language: str | None, *, force: bool
) -> WordModels | None:
    if language is None:
        return previous
    tag = language.strip().lower().replace("_", "-")
    if not LANGUAGE_PATTERN.fullmatch(tag):
        raise InputError(
            f"language is {language[:40]!r}, but it must be a language tag, such as de or pt-BR."
        )
    if previous is not None and previous.language == tag:
        return previous
    if previous is not None and previous.state_sums and not force:
        raise InputError(
            f"language is {tag!r}, but this speaker's words are enrolled in {previous.language!r}. "
            "Omit the language to add to them, or pass force=True (--force) to discard them."
        )
    return WordModels(tag)
