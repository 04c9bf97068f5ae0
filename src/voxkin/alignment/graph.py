"""Alignment graphs: the HMM states of every reading of a text (Toledano's sentence models, section 2)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from voxkin.alignment.text import Lattice
from voxkin.alignment.vocabulary import FILLER_STATE, SILENCE_STATES, Vocabulary
from voxkin.models.graph import NO_WORD, START, Graph, GraphBuilder

# The duration bounds of the filler model that stands for an unknown word.
FILLER_MIN_FRAMES_PER_LETTER = 2
FILLER_MAX_FRAMES_PER_LETTER = 12
FILLER_EXTRA_FRAMES = 30
FILLER_MAX_LETTERS = 10
MAX_LISTED_WORDS = 20  # in a message


@dataclass(frozen=True, eq=False)
class AlignmentGraph:
    graph: Graph
    words: tuple[str, ...]  # indexed by the graph's word indices
    unknown_words: tuple[str, ...]
    word_count: int = 0  # of the text, where each digit counts as a word

    def get_uncheckable_reason(self) -> str | None:
        """Return why the text cannot be checked: it is empty, or more than half of its words are unknown."""
        if not self.word_count:
            return "the prompt has no words"
        if 2 * len(self.unknown_words) > self.word_count:
            return f"too few of the prompt's words can be checked; unknown: {self.format_unknown_words()}"
        return None

    def format_unknown_words(self) -> str:
        return " ".join(self.unknown_words[:MAX_LISTED_WORDS])


def build_alignment_graph(
    lattice: Lattice, vocabulary: Vocabulary, filled_pauses: Sequence[str] = (), filled_pause_cost: float = 0
) -> AlignmentGraph:
    """Compile `lattice` into a graph of HMM states.

    Silence is optional around every word, and so is any of `filled_pauses`, at `filled_pause_cost` nats.
    An unknown word becomes a filler whose duration is bounded by its number of letters.
    """
    builder = GraphBuilder()
    words: list[str] = []
    # By lattice position: the last nodes of the words that end there, and the nodes that a word can follow.
    word_end_nodes: dict[int, list[int]] = {0: [START]}
    entry_nodes: dict[int, list[int]] = {}

    def add_optional_pause(predecessors: list[int]) -> list[int]:
        end_nodes = [*predecessors, _add_silence(builder, predecessors)]
        filled_pause_nodes: list[int] = []
        for word in filled_pauses:
            filled_pause_nodes += _add_pronunciations(
                builder, vocabulary, word, end_nodes, NO_WORD, filled_pause_cost
            )
        if not filled_pause_nodes:
            return end_nodes
        return [*end_nodes, *filled_pause_nodes, _add_silence(builder, filled_pause_nodes)]

    def add_word(word: str, predecessors: list[int]) -> list[int]:
        word_index = len(words)
        words.append(word)
        end_nodes = _add_pronunciations(builder, vocabulary, word, predecessors, word_index)
        return end_nodes or [_add_filler(builder, word, predecessors, word_index)]

    def resolve_entry_nodes(position: int) -> list[int]:
        # The pause is added on first use, so that all words that end at a position share it.
        if position in word_end_nodes:
            pause_nodes = add_optional_pause(word_end_nodes.pop(position))
            entry_nodes.setdefault(position, []).extend(pause_nodes)
        return entry_nodes.get(position, [])

    for edge in lattice.edges:
        nodes = resolve_entry_nodes(edge.start)
        if not nodes:
            continue
        for index, word in enumerate(edge.words):
            if index > 0:
                nodes = add_optional_pause(nodes)
            nodes = add_word(word, nodes)
        nodes_by_position = word_end_nodes if edge.words else entry_nodes
        nodes_by_position.setdefault(edge.end, []).extend(nodes)

    graph = builder.build_graph(resolve_entry_nodes(lattice.end))
    optional_symbol_count = sum(not edge.words for edge in lattice.edges)
    return AlignmentGraph(graph, tuple(words), lattice.unknown_words, lattice.end - optional_symbol_count)


def build_phone_loop(
    vocabulary: Vocabulary, insertion_penalty: float | None, competing_words: Sequence[str] = ()
) -> AlignmentGraph:
    """Build a graph that accepts any sequence of silence, units and `competing_words`.

    Each unit costs `insertion_penalty` nats, and None omits the units. Silence and the words have no cost.
    """
    builder = GraphBuilder()
    end_nodes = [builder.add_unit(SILENCE_STATES, [START])]
    if insertion_penalty is not None:
        for unit in vocabulary.units:
            end_nodes.append(_add_units(builder, vocabulary, (unit,), [START], 0, insertion_penalty))
    for word in competing_words:
        end_nodes += _add_pronunciations(builder, vocabulary, word, [START], 0)
    return AlignmentGraph(builder.build_graph(end_nodes, repeats=True), ("",), ())


def _add_silence(builder: GraphBuilder, predecessors: Iterable[int]) -> int:
    """Add the silence model and return its last node. It loops, as a pause can contain several noises."""
    first_node = len(builder)
    last_node = builder.add_unit(SILENCE_STATES, predecessors)
    builder.add_arcs([last_node], first_node)
    return last_node


def _add_filler(builder: GraphBuilder, word: str, predecessors: list[int], word_index: int) -> int:
    """Add the filler model for an unknown `word`, and return its last node."""
    letter_count = min(len(word), FILLER_MAX_LETTERS)
    min_frames = letter_count * FILLER_MIN_FRAMES_PER_LETTER
    max_frames = letter_count * FILLER_MAX_FRAMES_PER_LETTER + FILLER_EXTRA_FRAMES
    return builder.add_bounded_state(FILLER_STATE, predecessors, word_index, min_frames, max_frames)


def _add_pronunciations(
    builder: GraphBuilder,
    vocabulary: Vocabulary,
    word: str,
    predecessors: list[int],
    word_index: int,
    cost: float = 0,
) -> list[int]:
    """Add each pronunciation of `word` as a parallel branch, and return their last nodes."""
    return [
        _add_units(builder, vocabulary, units, predecessors, word_index, cost)
        for units in vocabulary.get_pronunciations(word)
    ]


def _add_units(
    builder: GraphBuilder,
    vocabulary: Vocabulary,
    units: Sequence[str],
    predecessors: list[int],
    word_index: int,
    cost: float,
) -> int:
    """Add `units` in sequence, with `cost` nats on entry, and return the last node."""
    last_node = builder.add_unit(vocabulary.get_unit_states(units[0]), predecessors, word_index, cost)
    for unit in units[1:]:
        last_node = builder.add_unit(vocabulary.get_unit_states(unit), [last_node], word_index)
    return last_node
