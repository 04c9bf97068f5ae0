"""Decoding graphs of left-to-right units, such as a transcript's alignment graph or a phone loop."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from voxkin.arrays import Int32, StateDict
from voxkin.kernels.trellis import UNREACHABLE, Topology, compute_frames_to_end

START = -1  # the implicit start node
NO_WORD = -1


@dataclass(frozen=True, eq=False)
class Graph:
    """A topology, with the unit and the word that each node belongs to."""

    topology: Topology
    units: Int32  # (nodes,): the first node of the node's unit
    words: Int32  # (nodes,): the word index given to the builder, or NO_WORD

    @property
    def min_frames(self) -> int:
        """The length of the shortest complete path."""
        topology = self.topology
        entry_nodes = topology.arc_targets[topology.arc_starts[-1] :]
        return 1 + int(topology.frames_to_end[entry_nodes].min(initial=UNREACHABLE))

    def to_state_dict(self) -> StateDict:
        return {**self.topology._asdict(), "units": self.units, "words": self.words}

    @classmethod
    def from_state_dict(cls, state_dict: StateDict) -> "Graph":
        topology = Topology(*(state_dict[name] for name in Topology._fields))
        return cls(topology, state_dict["units"], state_dict["words"])


class GraphBuilder:
    """Builds a `Graph`. Add units in the order in which they can be spoken, then call `build_graph`.

    Costs are negative log-probabilities, in nats. Use `START` as the predecessor of an initial unit.
    """

    def __init__(self) -> None:
        # Lists of Python objects would take 100 MB for the transcript of an hour.
        self._states = array("i")
        self._unit_starts = array("i")
        self._unit_words = array("i")
        self._nodes_without_self_loop = array("i")
        # The arcs other than those between consecutive nodes of a unit.
        self._arc_sources = array("i")
        self._arc_targets = array("i")
        self._arc_weights = array("f")

    def __len__(self) -> int:
        """Return the number of nodes, which is also the index of the next one."""
        return len(self._states)

    def add_unit(
        self, states: Sequence[int], predecessors: Iterable[int], word: int = NO_WORD, cost: float = 0
    ) -> int:
        """Add a left-to-right chain of `states` with self-loops and no skips, and return its last node.

        Each node in `predecessors` gets an arc to its first node, with `cost`.
        """
        first_node = len(self._states)
        self.add_arcs(predecessors, first_node, cost)
        self._states.extend(states)
        self._unit_starts.append(first_node)
        self._unit_words.append(word)
        return first_node + len(states) - 1

    def add_bounded_state(
        self, state: int, predecessors: Iterable[int], word: int, min_frames: int, max_frames: int
    ) -> int:
        """Add a `state` that lasts `min_frames` (≥ 2) to `max_frames` frames, and return its last node."""
        first_node = len(self)
        last_node = self.add_unit([state] * max_frames, predecessors, word)
        self._nodes_without_self_loop.extend(range(first_node, last_node + 1))
        self.add_arcs(range(first_node + min_frames - 2, last_node - 1), last_node)
        return last_node

    def add_arcs(self, sources: Iterable[int], target: int, cost: float = 0) -> None:
        """Add an arc with `cost` from each node in `sources` to the node `target`."""
        for source in sources:
            self._arc_sources.append(source)
            self._arc_targets.append(target)
            self._arc_weights.append(-cost)

    def build_graph(self, final_nodes: Iterable[int], *, repeats: bool = False) -> Graph:
        """Return the graph whose paths end in `final_nodes`.

        If `repeats` is true, a path may also return from a final node to `START` (Kleene plus).
        """
        num_nodes = len(self)
        unit_sizes = np.diff(self._unit_starts, append=num_nodes)
        units = np.repeat(self._unit_starts, unit_sizes)
        inner_nodes = np.flatnonzero(units[1:] == units[:-1]).astype(np.int32)
        sources = np.concatenate([inner_nodes, self._arc_sources])
        targets = np.concatenate([inner_nodes + 1, self._arc_targets])
        weights = np.concatenate([np.zeros(len(inner_nodes), np.float32), self._arc_weights])
        sources[sources == START] = num_nodes  # so that the entry arcs sort last
        order = np.argsort(sources, kind="stable")
        arc_starts = np.searchsorted(sources[order], np.arange(num_nodes + 1)).astype(np.int32)
        arc_targets = targets[order]

        has_self_loop = np.ones(num_nodes, dtype=bool)
        has_self_loop[np.asarray(self._nodes_without_self_loop)] = False
        is_final = np.zeros(num_nodes, dtype=bool)
        is_final[[node for node in final_nodes if node != START]] = True

        topology = Topology(
            states=np.array(self._states, dtype=np.int32),
            has_self_loop=has_self_loop,
            arc_starts=arc_starts,
            arc_targets=arc_targets,
            arc_weights=weights[order],
            frames_to_end=compute_frames_to_end(arc_starts, arc_targets, is_final),
            links_to_start=is_final & repeats,
        )
        return Graph(topology, units, np.repeat(self._unit_words, unit_sizes))
