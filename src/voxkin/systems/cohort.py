"""The impostor cohort for score normalization, as the model stores it."""

from dataclasses import dataclass
from typing import Self

from voxkin.arrays import (
    Int32,
    StateDict,
    add_key_prefix,
    array_to_text,
    split_by_prefix,
    text_to_array,
)
from voxkin.systems.handsets import HandsetDetector


@dataclass(frozen=True, eq=False)
class Cohort:
    """Serialized, anonymous speaker models for T-norm and speech segments for Z-norm."""

    voiceprints: list[StateDict]
    genders: list[str]  # of each voiceprint: "m", "f" or "?"
    probes: list[StateDict]
    probe_speaker_indices: Int32  # (probes,): the index of the same speaker's first voiceprint, or −1
    handsets: Int32  # (probes,): the detector's index of each probe's handset
    detector: HandsetDetector | None

    def to_state_dict(self) -> StateDict:
        state: StateDict = {
            "genders": text_to_array("".join(self.genders)),
            "owners": self.probe_speaker_indices,
            "handsets": self.handsets,
        }
        for index, voiceprint in enumerate(self.voiceprints):
            state |= add_key_prefix(f"voiceprint{index}", voiceprint)
        for index, probe in enumerate(self.probes):
            state |= add_key_prefix(f"probe{index}", probe)
        if self.detector:
            state |= add_key_prefix("detector", self.detector.to_state_dict())
        return state

    @classmethod
    def from_state_dict(cls, state: StateDict) -> Self:
        sections = split_by_prefix(state)
        genders = list(array_to_text(state["genders"]))
        return cls(
            voiceprints=[sections[f"voiceprint{index}"] for index in range(len(genders))],
            genders=genders,
            probes=[sections[f"probe{index}"] for index in range(len(state["owners"]))],
            probe_speaker_indices=state["owners"],
            handsets=state["handsets"],
            detector=HandsetDetector.from_state_dict(sections["detector"])
            if "detector" in sections
            else None,
        )
