"""The vectors of what people and the model said, and the passages that are nearest to a question in meaning."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from threading import Lock
from typing import NamedTuple

from transom.history.items import Item, Role
from transom.history.kinds import Kind, blocks
from transom.search.index import Index, Passage
from transom.search.ranking import CONTENDERS, Scores

Vector = Sequence[float]


class Said(NamedTuple):
    message: int
    number: int
    text: str
    """The part of the passage with that number which a person or the model said."""


class Vectors:
    """One embedding model's vectors for one index. Passages wait here for theirs, and any thread may bring them."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.messages = 0
        """How many of the index's messages have been read."""
        self._waiting: list[Said] = []
        self._numbers = array("I")
        self._rows = bytearray()
        """The vector of each of `_numbers`, scaled to a length of one."""
        self._lock = Lock()

    @property
    def size(self) -> int:
        return len(self._rows)

    def read(self, index: Index, item: Item) -> None:
        """Takes the index's next message."""
        said = list(_said_in(index, self.messages, item))
        with self._lock:
            self._waiting += said
            self.messages += 1

    def truncate(self, index: Index, length: int) -> None:
        """Forgets the messages from `length` on."""
        if length >= self.messages:
            return
        first = index.firsts[length]
        with self._lock:
            kept = bisect_left(self._numbers, first)
            del self._rows[kept * self._row_bytes() :], self._numbers[kept:]
            del self._waiting[bisect_left(self._waiting, Said(length, first, "")) :]
            self.messages = length

    def waiting(self, most: int) -> list[Said]:
        """The oldest passages that have no vector yet."""
        return self._waiting[:most]

    def add(self, batch: list[Said], vectors: Sequence[Vector]) -> None:
        """A batch is dropped if the history has changed under it. Raises ValueError for vectors of another length."""
        rows = _unit_rows(vectors)
        with self._lock:
            if self._numbers and len(rows) != len(batch) * self._row_bytes():
                raise ValueError("The vectors have changed in length.")
            if self._waiting[: len(batch)] == batch:
                del self._waiting[: len(batch)]
                self._numbers.extend(said.number for said in batch)
                self._rows += rows

    def skip(self, batch: list[Said]) -> None:
        """These passages can then be found only by their words."""
        with self._lock:
            if self._waiting[: len(batch)] == batch:
                del self._waiting[: len(batch)]

    def nearest(self, vector: Vector) -> Scores:
        """How much nearer than usual the nearest passages are. Raises ValueError for a vector of another length."""
        import numpy

        with self._lock:
            if not self._numbers:
                return {}
            numbers = self._numbers[:]
            asked = numpy.frombuffer(_unit_rows([vector]), numpy.float32)
            similarity = numpy.frombuffer(self._rows, numpy.float32).reshape(len(numbers), -1) @ asked
        # Models differ in how similar they find unrelated texts, so only the lead over the median counts.
        # Squaring it makes the few near passages stand out from the many that are merely on the subject.
        lead = similarity - numpy.median(similarity)
        return {numbers[row]: float(lead[row]) ** 2 for row in lead.argsort()[-CONTENDERS:] if lead[row] > 0}

    def _row_bytes(self) -> int:
        return len(self._rows) // max(1, len(self._numbers))


def _unit_rows(vectors: Sequence[Vector]) -> bytes:
    # numpy takes time and memory to load, and only those who set `embedding_model` need it.
    import numpy

    rows = numpy.array(vectors, numpy.float64)
    lengths = numpy.linalg.norm(rows, axis=1, keepdims=True)
    return bytes((rows / numpy.where(lengths > 0, lengths, 1)).astype(numpy.float32).tobytes())


def _said_in(index: Index, message: int, item: Item) -> Iterator[Said]:
    """Calls, their results and a program's text are most of an agent's history, and are better found by words."""
    if item.role == Role.ASSISTANT:
        spoken = [item.text[item.thought_length :]]
    elif item.role == Role.USER:
        spoken = [block.text for block in blocks(item) if block.kind is Kind.TYPED]
    else:
        return
    transcript, parts, stop = index.text(message), dict[int, list[str]](), 0
    for text in spoken:
        if (start := transcript.find(text, stop)) < 0:
            continue
        stop = start + len(text)
        for number in index.overlapping(Passage(message, start, stop)):
            passage = index.passage(number)
            parts.setdefault(number, []).append(transcript[max(start, passage.start) : min(stop, passage.stop)])
    for number, texts in parts.items():
        if text := " ".join(texts).strip():
            yield Said(message, number, text)
