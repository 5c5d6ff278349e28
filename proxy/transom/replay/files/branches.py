"""Clients keep each edit, regeneration and rewind as a branch of a tree. The main one ends where the user left off."""

from collections.abc import Callable, Mapping

from transom.replay.files.chat import Notes
from transom.wire.codec import Json, as_count, as_object, as_text


def branch_of_map(nodes: Json, link: str, leaf: str, time_of: Callable[[Json], object], notes: Notes) -> list[Json]:
    """Of a tree saved as an object, by id and in any order."""
    parents = {name: as_text(as_object(node).get(link)) for name, node in nodes.items()}
    if leaf not in nodes:
        inner = set(parents.values())
        leaves = [name for name in reversed(nodes) if name not in inner] or list(nodes)
        leaf = max(leaves, key=lambda name: as_count(time_of(as_object(nodes[name]))), default="")
        notes.remarks.append("The chat lacks its current message, so its newest branch is followed.")
    names = _walk(parents, leaf)
    notes.broken_links += any(parents[name] for name in names[:1])
    return [as_object(nodes[name]) for name in names]


def branch_of_log(entries: list[tuple[str, str, Json]], leaf: str, notes: Notes) -> list[Json]:
    """Of a tree saved a line at a time, as (id, parent, entry).

    A crash can lose a line, so an entry whose parent was never written follows the line before. An entry that a
    compaction wrote again keeps its first place.
    """
    written, parents, found, guessed, last = {name for name, _, _ in entries}, dict[str, str](), {}, set(), ""
    for name, parent, entry in entries:
        if name not in parents:
            if parent and parent not in written:
                parent = last
                guessed.add(name)
            parents[name], found[name], last = parent, entry, name
    names = _walk(parents, leaf)
    notes.broken_links += len(guessed.intersection(names))
    return [found[name] for name in names]


def _walk(parents: Mapping[str, str], leaf: str) -> list[str]:
    seen: dict[str, None] = {}
    while leaf and leaf in parents:
        if leaf in seen:
            raise ValueError(f"its parent links form a cycle, at {leaf!r:.60}.")
        seen[leaf], leaf = None, parents[leaf]
    return list(reversed(seen))
