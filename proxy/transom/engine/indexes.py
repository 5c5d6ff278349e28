"""Search indexes, built when a model first searches and then only added to."""

from array import array
from dataclasses import dataclass, field

from transom.history.history import History
from transom.history.items import Role
from transom.lru import Lru
from transom.search.index import Hit, Index

_HITS = 5


@dataclass
class _Indexed:
    index: Index = field(default_factory=Index)
    digests: "array[int]" = field(default_factory=lambda: array("Q"))


class Indexes:
    def __init__(self, cache_bytes: int) -> None:
        self._cache: Lru[tuple[int, int], _Indexed] = Lru(cache_bytes)

    def clear(self) -> None:
        self._cache.clear()

    def search(self, tenant: int, history: History, window_start: int, query: str) -> list[Hit]:
        """Blocks. An index is out of the cache while it is in use, so two threads never share one."""
        key = tenant, history.chain[min(len(history), history.head + 4)]
        indexed = self._cache.pop(key) or _Indexed()
        old, new = indexed.digests, history.digests
        same = len(old)
        if new[:same] != old:
            same = next((n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
            # A system prompt that changes on every request must not cost the index.
            if same < history.head and new[history.head : len(old)] == old[history.head :]:
                same = len(old)
            indexed.index.truncate(same)

        def text_of(index: int) -> str:
            return history.load(index).transcript() if index >= history.head else ""

        indexed.index.extend(map(text_of, range(same, len(history))))
        indexed.digests = new
        # What the model can still see ranks low. In a first window, that is said only of the newest request.
        visible = window_start or max(0, history.roles.rfind(Role.USER))
        hits = indexed.index.search(query, text_of, _HITS, visible or None)
        self._cache.put(key, indexed, indexed.index.size + 8 * len(new))
        return hits
