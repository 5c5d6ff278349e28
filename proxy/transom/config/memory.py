"""The bounds on memory whose defaults follow what a process may use."""

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from transom.config.schema import Server

_MOST_BY_DEFAULT = 512 * 2**20
# One long message with an emoji in it takes up to 25 times its size while it is cut. That must fit beside full caches.
_BODIES_SHARE = 38
_CACHES_SHARE = 4


def open_bytes(settings: Server) -> int:
    return settings.max_open_bytes or min(_MOST_BY_DEFAULT, _memory(settings.workers) // _BODIES_SHARE)


def cache_bytes(settings: Server) -> int:
    if "cache_bytes" in settings.model_fields_set:
        return settings.cache_bytes
    return min(settings.cache_bytes, _memory(settings.workers) // _CACHES_SHARE)


def _memory(workers: int) -> int:
    """A worker's part of the machine or of its control group, within its own limits."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limits = [_shared_memory() // workers]
    # Threads and libraries reserve much address space that they never use.
    for kind, parts in (resource.RLIMIT_DATA, 1), (resource.RLIMIT_AS, 2):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(limit // parts)
    return min(limits)


@cache
def _shared_memory() -> int:
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *group_limits(Path("/"))])


def group_limits(root: Path) -> list[int]:
    """Those of this process's control group and of all above it, in Linux's two layouts."""
    files, limits = [], []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                group, name = PurePosixPath(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
                files += [root / "sys/fs/cgroup" / controllers / one / name for one in (group, *group.parents)]
    for file in files:
        with suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return limits
