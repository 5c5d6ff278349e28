"""The bounds on caches. An entry that is larger than its cache is not kept, and the others stay."""

import json
import resource
import tracemalloc

import pytest

from tests.harness import words
from transom import Config
from transom.config import memory
from transom.lru import Lru
from transom.wire.apis import CHAT
from transom.wire.reader import Reader
from transom.wire.rope import Rope

# Other tests leave threads behind, which allocate too.
OWN = [
    tracemalloc.Filter(True, pattern) for pattern in (__file__, "*/transom/wire/*", "*/transom/history/*", "*/lru.py")
]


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


@pytest.mark.parametrize(("cache_bytes", "most"), [(300_000, 300_000), (10_000_000, 1_500_000)])
def test_short_conversations_level_off_within_the_bound(cache_bytes, most):
    """A small cache is bounded by its bytes, and a larger one by its number of bodies, long before it is full."""
    reader, text, held = Reader(cache_bytes), words(1800), []
    tracemalloc.start()
    try:
        for numbers in range(200), range(200, 400):
            for number in numbers:
                message = {"role": "user", "content": text.replace("fox", str(number))}
                reader.read(CHAT, json.dumps({"messages": [message]}).encode())
            snapshot = tracemalloc.take_snapshot().filter_traces(OWN)
            held.append(sum(trace.size for trace in snapshot.traces))
    finally:
        tracemalloc.stop()
    assert most / 3 < held[1] < min(most, held[0] * 1.2)


def test_the_default_bounds_follow_the_memory(monkeypatch):
    def bounds(shared, own=resource.RLIM_INFINITY, **server):
        monkeypatch.setattr(memory, "_shared_memory", lambda: shared * 2**20)
        monkeypatch.setattr(resource, "getrlimit", lambda kind: (own, own))
        settings = Config(server=server).server
        return memory.open_bytes(settings) >> 20, memory.cache_bytes(settings) >> 20

    assert bounds(64_000) == (512, 512)
    assert bounds(1200) == bounds(2400, workers=2) == bounds(64_000, 2400 * 2**20) == (31, 300)
    assert bounds(1200, max_open_bytes="1g", cache_bytes="512m") == (1024, 512)


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "1000"}),
        ("0::/", {"memory.max": "1000"}),
        ("4:memory:/docker/x\n1:cpu:/\n0::/", {"memory/memory.limit_in_bytes": "1000"}),
    ],
)
def test_a_containers_limit_is_found(tmp_path, groups, files):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{name}": files[name] for name in files}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory.group_limits(tmp_path) == [1000]
