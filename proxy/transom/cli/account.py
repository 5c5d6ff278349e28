"""Keeps other accounts on this machine from the memory of `transom run`.

A secret in the proxy's address would not do, as several clients take that in an argument, which anyone can list.
So the system is asked whose socket the other end of a connection is.
"""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from transom.errors import Problem
from transom.server.app import problem_page
from transom.threads import in_thread

Endpoint = tuple[str, int]

_ESTABLISHED = "01"
# Java and others reach an IPv4 address from an IPv6 socket.
_MAPPED = "::ffff:"
# The kernel's table comes in pages, and can skip a row if another socket closes between two of them.
_TRIES = 3
_REFUSAL = "This run has a memory, so it serves only programs of the account that started it, outside any container."


def for_own_account(app: ASGIApp) -> ASGIApp:
    is_own = is_own_in_proc if sys.platform == "linux" else is_own_by_process

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        client, server = scope["client"], scope["server"]
        if client and await in_thread(lambda: any(is_own(client, server) for _ in range(_TRIES))):
            return await app(scope, receive, send)
        return await problem_page(Request(scope), Problem(403, "other_account", _REFUSAL))(scope, receive, send)

    return guarded


def is_own_in_proc(client: Endpoint, server: Endpoint) -> bool:
    """Linux lists each socket with its owner, even if its process may not be inspected."""
    for table, family, prefix in ("tcp", socket.AF_INET, ""), ("tcp6", socket.AF_INET6, _MAPPED):
        ends = [_as_listed(socket.inet_pton(family, prefix + host), port) for host, port in (client, server)]
        with suppress(OSError):
            for row in map(str.split, Path("/proc/net", table).read_text().splitlines()):
                # A socket that has been closed is listed as root's.
                if row[1:4] == [*ends, _ESTABLISHED]:
                    return int(row[7]) == os.geteuid()
    return False


def _as_listed(address: bytes, port: int) -> str:
    return "".join(f"{word:08X}" for word in memoryview(address).cast("I")) + f":{port:04X}"


def is_own_by_process(client: Endpoint, server: Endpoint) -> bool:
    """Other systems list sockets only by process."""
    import psutil

    account = psutil.Process().username()
    # The command is among the newest processes, which mostly come last.
    for process in reversed(list(psutil.process_iter())):
        with suppress(psutil.Error):
            for one in process.net_connections("tcp") if process.username() == account else ():
                ends = [(end.ip.removeprefix(_MAPPED), end.port) for end in (one.laddr, one.raddr) if end]
                if ends == [client, server]:
                    return True
    return False
