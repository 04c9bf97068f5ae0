"""The `Check` protocol, with its input and its result."""

from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from voxkin.alignment.prompt_check import DEFAULT_THRESHOLD, PromptCheck

if TYPE_CHECKING:
    from voxkin.inference.model import Model
    from voxkin.inference.probe import Probe, Voiceprint


class PromptMatch(NamedTuple):
    """The score of the prompt, with the threshold of the subsystem that computed it."""

    result: PromptCheck
    threshold: float = DEFAULT_THRESHOLD


class Trial(NamedTuple):
    """One probe against one voiceprint.

    A check runs once for each trial. Take anything expensive from `probe.analysis`, or from
    `probe.get_subsystem_probe` with one of `model.subsystems`: both compute once for each recording.
    """

    probe: "Probe"
    voiceprint: "Voiceprint"
    model: "Model"
    prompt_match: PromptMatch | None  # None if there is no prompt, or the model is text-independent


class CheckResult(NamedTuple):
    """`undecided` means that the trial cannot be judged, and `fail` that it must be rejected."""

    status: Literal["pass", "fail", "undecided"]
    reason_code: str = ""  # a stable identifier in snake case
    message: str = ""  # the verdict's `reason`: the cause and the correction


PASSED = CheckResult("pass")


class Check(Protocol):
    """A thread-safe function of one trial. Register it in `voxkin.checks.registry.CHECKS`."""

    def __call__(self, trial: Trial, /) -> CheckResult: ...
