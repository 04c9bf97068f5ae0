"""Grouping recordings by speaker, from the LLR of every pair.

Average linkage proposes the clusters. The result is the most probable partition among them under a Chinese
restaurant process (CRP) prior. So weak pairs can form a cluster together, while a single pair needs a higher
LLR in a larger batch.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.special import ndtr

from voxkin.arrays import Float64

# The CRP's concentration for each recording, if impostor pairs have a mean likelihood ratio of 1, as they do
# with an exact calibration. Easier impostors lower it, by at most `MIN_IMPOSTOR_RATIO`.
CONCENTRATION_PER_ITEM = 2
MIN_IMPOSTOR_RATIO = 0.05
# Similar voices can have a positive LLR. Two clusters merge only if the mean LLR between them is at least
# this fraction of the way from the batch's impostor LLR to the mean LLR within them.
MIN_RELATIVE_LLR = 0.6


class _Node(NamedTuple):
    """A candidate cluster."""

    size: int
    children: tuple[int, ...]
    llr_sum: float  # over its pairs
    evidence: float  # approximates the LLR of one speaker against `size` speakers; −inf if it must be split


def cluster_by_llr(llrs: Float64, threshold: float) -> list[list[int]]:
    """Return the indices in each cluster, largest cluster first. `llrs` is a condensed matrix, (pairs,).

    The evidence of each cluster reaches `threshold`. For two recordings, the evidence is their LLR.
    """
    nodes = _build_tree(llrs)
    item_count = nodes[-1].size
    concentration = CONCENTRATION_PER_ITEM * item_count * _estimate_impostor_ratio(llrs)
    is_cluster = _select_nodes(nodes, threshold, concentration)

    clusters: list[list[int]] = []
    stack: list[tuple[int, list[int] | None]] = [(len(nodes) - 1, None)]
    while stack:
        index, members = stack.pop()
        if members is None and is_cluster[index]:
            members = []
            clusters.append(members)
        if members is not None and index < item_count:
            members.append(index)
        stack += [(child, members) for child in nodes[index].children]
    return sorted(map(sorted, clusters), key=lambda indices: (-len(indices), indices[0]))


def _estimate_impostor_ratio(llrs: Float64) -> float:
    """Return the mean likelihood ratio of a Gaussian that is fitted to the lower half of `llrs`."""
    lower_llr, median = np.quantile(llrs, [ndtr(-1), 0.5])
    return max(math.exp(min(median + (median - lower_llr) ** 2 / 2, 0)), MIN_IMPOSTOR_RATIO)


def _build_tree(llrs: Float64) -> list[_Node]:
    """Return the leaves, and then the merges of average linkage."""
    max_llr = float(llrs.max())
    merges = linkage(max_llr - llrs, "average")
    impostor_llr = float(np.median(llrs[llrs < 0])) if llrs.min() < 0 else -math.inf
    nodes = [_Node(1, (), 0, 0)] * (len(merges) + 1)
    for first_index, second_index, distance, _ in merges.tolist():
        children = (int(first_index), int(second_index))
        first, second = (nodes[index] for index in children)
        size = first.size + second.size
        mean_llr = max_llr - distance
        between_sum = mean_llr * first.size * second.size
        within_sum = first.llr_sum + second.llr_sum
        within_mean = within_sum / max(math.comb(first.size, 2) + math.comb(second.size, 2), 1)
        min_llr = max(MIN_RELATIVE_LLR * within_mean + (1 - MIN_RELATIVE_LLR) * impostor_llr, 0)
        # The pairs share recordings, so they count as the harmonic mean of the two sizes.
        merge_evidence = 2 * between_sum / size if mean_llr >= min_llr else -math.inf
        evidence = first.evidence + second.evidence + merge_evidence
        nodes.append(_Node(size, children, within_sum + between_sum, evidence))
    return nodes


def _select_nodes(nodes: list[_Node], threshold: float, concentration: float) -> list[bool]:
    """Return whether each node is more probable as one cluster than in any partition of its subtree."""
    best_scores: list[float] = []  # log posteriors, relative to one cluster for each recording
    is_cluster = []
    for node in nodes:
        split_score = sum(best_scores[child] for child in node.children)
        score = node.evidence + math.lgamma(node.size) - (node.size - 1) * math.log(concentration)
        is_cluster.append(not node.children or (node.evidence >= threshold and score > split_score))
        best_scores.append(score if is_cluster[-1] else split_score)
    return is_cluster
