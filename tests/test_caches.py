"""An entry that is larger than its cache is not kept, and the others stay."""

import json

from tests.harness import words
from transom.lru import Lru
from transom.wire.apis import CHAT
from transom.wire.reader import Reader
from transom.wire.rope import Rope


def test_an_entry():
    cache = Lru(10)
    for key, size in ("small", 4), ("grows", 4), ("grows", 11), ("large", 11):
        cache.put(key, size, size)
    assert [cache.get(key) for key in ("small", "grows", "large")] == [4, None, None]


def test_a_body_that_shares_its_bucket():
    """Both histories end in the same bytes at the same place, and only one has a large field after that."""
    reader = Reader(100_000)
    small, large = (
        json.dumps({"messages": [{"role": "user", "content": first + words(2000)}], "extra": "x" * size}).encode()
        for first, size in (("A", 0), ("B", 200_000))
    )
    for body in small, large:
        reader.read(CHAT, body)
    assert reader.known_start(CHAT, Rope([small])) and not reader.known_start(CHAT, Rope([large]))
