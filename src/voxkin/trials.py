"""A trial list, with the speakers and genders that reports need."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from os.path import commonprefix
from typing import Self

import numpy as np
from numpy.typing import NDArray

from voxkin.arrays import Int32, Mask

UNKNOWN_GENDER = 0
FEMALE = 1
MALE = 2
GENDER_CODES = {"f": FEMALE, "m": MALE}


@dataclass(frozen=True, eq=False)
class Trials:
    """Trials in file order. Each array has shape (trials,).

    Speaker identities and genders are used for metrics and calibration, never to score a trial.
    """

    models: list[str]  # the ids that occur in at least one trial
    tests: list[str]
    model_index: Int32  # into `models`
    test_index: Int32  # into `tests`
    is_target: Mask
    model_speakers: Mapping[str, str] = field(default_factory=dict)
    test_speakers: Mapping[str, str] = field(default_factory=dict)
    genders: Mapping[str, str] = field(default_factory=dict)  # by speaker id

    def __len__(self) -> int:
        return len(self.is_target)

    def select_trials(self, mask: Mask) -> Self:
        return replace(
            self,
            model_index=self.model_index[mask],
            test_index=self.test_index[mask],
            is_target=self.is_target[mask],
        )

    def group_by_test(self) -> dict[str, NDArray[np.intp]]:
        """Return the indices of each test's trials."""
        trial_counts = np.bincount(self.test_index, minlength=len(self.tests))
        sorted_indices = np.argsort(self.test_index, kind="stable")
        groups = np.split(sorted_indices, np.cumsum(trial_counts)[:-1])
        return dict(zip(self.tests, groups, strict=True))

    @cached_property
    def speakers(self) -> tuple[list[str], Int32, Int32]:
        """All speaker ids, then each trial's claimed speaker and test speaker as indices into those ids.

        A test without a listed speaker takes the speaker of a model for which it is a target. Otherwise its
        id is parsed as in VoxCeleb: `speaker/...`, after any directory prefix that all ids share.
        """
        model_prefix = _find_common_directory(self.models)
        model_speakers = [
            self.model_speakers.get(model) or _parse_speaker_id(model, model_prefix) for model in self.models
        ]

        target_models = np.full(len(self.tests), -1)
        target_models[self.test_index[self.is_target]] = self.model_index[self.is_target]
        test_prefix = _find_common_directory(self.tests)
        test_speakers = []
        for test, target_model in zip(self.tests, target_models.tolist(), strict=True):
            if self.test_speakers.get(test):
                test_speakers.append(self.test_speakers[test])
            elif target_model >= 0:
                test_speakers.append(model_speakers[target_model])
            else:
                test_speakers.append(_parse_speaker_id(test, test_prefix))

        speaker_ids = list(dict.fromkeys(model_speakers + test_speakers))
        speaker_indices = {speaker: index for index, speaker in enumerate(speaker_ids)}
        by_model = np.array([speaker_indices[speaker] for speaker in model_speakers], np.int32)
        by_test = np.array([speaker_indices[speaker] for speaker in test_speakers], np.int32)
        return speaker_ids, by_model[self.model_index], by_test[self.test_index]

    def get_gender_codes(self) -> tuple[Int32, Int32]:
        """Return `FEMALE`, `MALE` or `UNKNOWN_GENDER` for each trial's claimed speaker and test speaker."""
        speaker_ids, claimed_speakers, test_speakers = self.speakers
        genders = [self.genders.get(speaker, "") for speaker in speaker_ids]
        codes = np.array([GENDER_CODES.get(gender, UNKNOWN_GENDER) for gender in genders], np.int32)
        return codes[claimed_speakers], codes[test_speakers]

    def get_cross_sex_mask(self) -> Mask:
        """Return which trials have speakers whose genders are both known and differ."""
        claimed_genders, test_genders = self.get_gender_codes()
        are_known = (claimed_genders != UNKNOWN_GENDER) & (test_genders != UNKNOWN_GENDER)
        return np.asarray(are_known & (claimed_genders != test_genders))


def _find_common_directory(ids: list[str]) -> str:
    prefix = commonprefix(ids)  # noqa: RUF071  the next line truncates it to a whole directory
    directory, separator, _ = prefix.rpartition("/")
    return directory + separator


def _parse_speaker_id(utterance_id: str, prefix: str) -> str:
    return utterance_id.removeprefix(prefix).partition("/")[0]
