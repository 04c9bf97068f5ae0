"""Finding which of the enrolled speakers a recording is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from voxkin.checks.reused_audio import REUSED_ENROLLMENT
from voxkin.errors import InputError
from voxkin.frontend.analysis import Analysis
from voxkin.inference.model import Model
from voxkin.inference.probe import Probe
from voxkin.inference.verdict import VOICE_MISMATCH, Verdict
from voxkin.store.store import SpeakerRecord, Store
from voxkin.workflows.adaptive_threshold import AdaptiveThreshold
from voxkin.workflows.search_index import SearchIndex
from voxkin.workflows.speakers import normalize_group_name
from voxkin.workflows.stored_galleries import read_gallery

CANDIDATE_COUNT = 16  # how many speakers with the nearest embeddings are scored by the full model
GALLERY_BATCH_SIZE = 64  # voiceprints that a search holds in memory at once
MAX_RANKED_SPEAKERS = 5
BEST_MATCH_REASON = "the best match, if the speaker is enrolled"


@dataclass(frozen=True)
class Candidate:
    """An enrolled speaker's name, and the recording's log-likelihood ratio against that voiceprint."""

    name: str
    llr: float


@dataclass(frozen=True)
class Identification:
    """The result of an identification. In Python, it is true only if `decision` is `"accept"`.

    Attributes
    ----------
    decision
        `"accept"` if an enrolled speaker matches, `"reject"` if none does, and `"undecided"` if the
        recording can't be scored. A closed-set identification gives `"best_match"`, and never `"accept"`.
    name
        The speaker that matches, the best match of a closed set, or None.
    reason
        An explanation of the decision.
    ranked
        Up to five speakers with the highest LLRs, best first. It is empty if the decision is undecided.
    reason_code
        A stable identifier of the cause: that of the best speaker's verdict, `"best_match"` or
        `"no_speakers_enrolled"`.
    threshold
        The lowest LLR at which the best speaker is accepted, or None if `ranked` is empty. It rises with the
        number of speakers that are searched.
    """

    decision: Literal["accept", "reject", "undecided", "best_match"]
    name: str | None
    reason: str
    ranked: list[Candidate]
    reason_code: str = field(kw_only=True)
    threshold: float | None = field(default=None, kw_only=True)

    def __bool__(self) -> bool:
        return self.decision == "accept"


class SearchResult(NamedTuple):
    speaker: SpeakerRecord
    verdict: Verdict

    @property
    def is_reused_audio(self) -> bool:
        """Whether the voice matches, but the recording is part of this speaker's enrollment."""
        return self.verdict.reason_code == REUSED_ENROLLMENT.reason_code


class Identifier:
    """Scores a recording against many speakers of `store`. `get_model` maps a fingerprint to its model."""

    def __init__(
        self, store: Store, adaptive_threshold: AdaptiveThreshold, get_model: Callable[[str], Model]
    ) -> None:
        self.index = SearchIndex(store)
        self._store = store
        self._adaptive_threshold = adaptive_threshold
        self._get_model = get_model

    def identify_speaker(self, analysis: Analysis, group: str | None, *, closed_set: bool) -> Identification:
        """See `Verifier.identify`."""
        results = self.search_speakers(lambda model: model.prepare(analysis), group)
        if not results:
            return Identification(
                "reject", None, "nobody is enrolled", [], reason_code="no_speakers_enrolled"
            )
        best = _select_best_result(results)
        verdict = best.verdict
        if verdict.decision == "undecided":
            return Identification("undecided", None, verdict.reason, [], reason_code=verdict.reason_code)
        if verdict:
            self._store.update_last_used(best.speaker)

        ranked = [Candidate(item.speaker.name, item.verdict.llr) for item in results[:MAX_RANKED_SPEAKERS]]
        if closed_set and not best.is_reused_audio:
            return Identification(
                "best_match",
                best.speaker.name,
                BEST_MATCH_REASON,
                ranked,
                reason_code="best_match",
                threshold=verdict.threshold,
            )
        is_unknown = verdict.reason_code == VOICE_MISMATCH.reason_code
        return Identification(
            verdict.decision,
            best.speaker.name if verdict else None,
            "no enrolled voice matches" if is_unknown else verdict.reason,
            ranked,
            reason_code=verdict.reason_code,
            threshold=verdict.threshold,
        )

    def search_speakers(
        self, get_probe: Callable[[Model], Probe], group: str | None = None
    ) -> list[SearchResult]:
        """Score each model's nearest candidates at the threshold for the whole search, highest LLR first."""
        member_names = {} if group is None else self._list_group_names(group)
        group_counts = {fingerprint: len(names) for fingerprint, names in member_names.items()}
        speaker_counts = group_counts or self.index.count_speakers()
        results: list[SearchResult] = []
        for fingerprint in sorted(speaker_counts):
            model = self._get_model(fingerprint)
            probe = get_probe(model)
            index = self.index.get_index(model)
            names = index.select_candidates(probe, CANDIDATE_COUNT, member_names.get(fingerprint))
            # The index can have speakers who were enrolled after the count.
            added_count = 0 if member_names else max(len(index) - speaker_counts[fingerprint], 0)
            results += self._score_speakers(model, probe, names, sum(speaker_counts.values()) + added_count)
        return sorted(results, key=lambda result: -result.verdict.llr)

    def search_other_speakers(
        self, model: Model, probe: Probe, name: str, candidate_count: int
    ) -> list[SearchResult]:
        """Score the nearest speakers of `model` except `name`, or none if it has no search embedding."""
        index = self.index.get_index(model)
        if not index.has_embeddings:
            return []
        names = index.select_candidates(probe, candidate_count, excluded_name=name)
        return self._score_speakers(model, probe, names, max(len(index) - 1, 1))

    def _score_speakers(
        self, model: Model, probe: Probe, names: Sequence[str], speaker_count: int
    ) -> list[SearchResult]:
        if not names:
            return []
        impostor_version = self._store.read_impostor_version()
        threshold = self._adaptive_threshold.get_threshold(model, impostor_version, speaker_count)
        results: list[SearchResult] = []
        for start in range(0, len(names), GALLERY_BATCH_SIZE):
            batch_names = names[start : start + GALLERY_BATCH_SIZE]
            batch, gallery = read_gallery(self._store, model, batch_names, probe.quality)
            results += map(SearchResult, batch, model.judge(probe, gallery, threshold=threshold))
        return results

    def _list_group_names(self, group: str) -> dict[str, list[str]]:
        names = self._store.list_group_names(normalize_group_name(group))
        if not names:
            raise InputError(f"the group {group!r} has no speakers. See 'voxkin groups list'.")
        return names


def _select_best_result(results: Sequence[SearchResult]) -> SearchResult:
    """`results` are sorted by LLR, highest first."""
    # Reused audio comes first, because one speaker's enrollment must not be accepted as a similar speaker.
    reused_results = [result for result in results if result.is_reused_audio]
    # Speakers of different models have different thresholds, so the highest LLR need not be an accept.
    accepted_results = [result for result in results if result.verdict]
    return (reused_results or accepted_results or results)[0]
