"""The exception hierarchy, and helpers that format error messages."""

from collections.abc import Sequence

MAX_LISTED_NAMES = 5


class InputError(ValueError):
    """Invalid usage or input. The message names the file or parameter, the cause and the correction."""


class AudioError(InputError):
    """A recording cannot be decoded."""


class TooLongError(AudioError):
    """A recording exceeds the duration limit."""


class UnusableSpeechError(InputError):
    """An enrollment utterance has no speech, too little speech, or too much clipping."""


class VoiceMismatchError(InputError):
    """An enrollment utterance scores as a different speaker."""


class MultipleSpeakersError(InputError):
    """An enrollment utterance has more than one speaker."""


class TextMismatchError(InputError):
    """An enrollment utterance does not match its transcript."""


class UnknownSpeakerError(InputError):
    """No speaker is enrolled under the given name."""


class StoreError(InputError):
    """The voiceprint store is corrupt, locked or unreachable."""

    store_name: str | None = None  # set once the message starts with it


class ChallengeError(InputError):
    """A challenge is unknown, already used, expired, or was issued for another speaker."""


class RateLimitError(InputError):
    """There were too many attempts. The caller may retry after `retry_after_seconds`."""

    def __init__(self, message: str, retry_after_seconds: float) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


class ClusterError(RuntimeError):
    """The cluster is unreachable. This is not an `InputError`, because jobs may log those and continue."""


def raise_problems(problems: Sequence[str], error_class: type[InputError] = InputError) -> None:
    """Raise one `error_class` that lists all `problems`. Do nothing if there are none."""
    if len(problems) == 1:
        raise error_class(problems[0])
    if problems:
        raise error_class("\n  ".join([f"{len(problems)} problems:", *problems]))


def format_name_list(names: Sequence[str]) -> str:
    """Join the first `MAX_LISTED_NAMES` names with commas, and count the rest."""
    listed_names = ", ".join(names[:MAX_LISTED_NAMES])
    if len(names) <= MAX_LISTED_NAMES:
        return listed_names
    return f"{listed_names} and {len(names) - MAX_LISTED_NAMES:,} more"
