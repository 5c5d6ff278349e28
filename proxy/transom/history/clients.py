"""The table of known clients, `data/clients.toml`."""

import re
import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec

_LONGEST_NAME = 1000


class StandingMark(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    subject: str
    pattern: str
    by_field: bool = False


class KnownClient(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    session_headers: tuple[str, ...] = ()
    affinity_headers: tuple[str, ...] = ()
    parent_headers: tuple[str, ...] = ()
    agent_headers: tuple[str, ...] = ()
    lasting_users: tuple[str, ...] = ()
    summaries: tuple[str, ...] = ()
    summary_questions: tuple[str, ...] = ()
    side_requests: tuple[str, ...] = ()
    summary_requests: tuple[str, ...] = ()
    blanked_results: tuple[str, ...] = ()
    program_tags: tuple[str, ...] = ()
    program_blocks: tuple[str, ...] = ()
    program_endings: tuple[str, ...] = ()
    standing_blocks: tuple[StandingMark, ...] = ()
    standing_notices: tuple[StandingMark, ...] = ()
    removals: tuple[str, ...] = ()
    typed_notices: tuple[str, ...] = ()
    typed_results: tuple[str, ...] = ()
    skill_blocks: tuple[str, ...] = ()
    rejections: tuple[str, ...] = ()
    refused_results: tuple[str, ...] = ()
    failed_results: tuple[str, ...] = ()
    background_results: tuple[str, ...] = ()
    answer_tools: tuple[str, ...] = ()
    state_tools: tuple[str, ...] = ()
    keep_tools: tuple[str, ...] = ()


def client_rows() -> dict[str, dict[str, Any]]:
    return tomllib.loads((files("transom") / "data/clients.toml").read_text("utf-8"))


@cache
def all_clients() -> KnownClient:
    """The rows as one. Their marks are distinct enough that no request has to say which client it is from."""
    rows = client_rows().values()
    names = {name for row in rows for name in row}
    return msgspec.convert(
        {name: [entry for row in rows for entry in row.get(name, ())] for name in names}, KnownClient
    )


def lasting_user(name: str) -> str:
    """An end user's name, without any part that a known client changes with each session."""
    found = (re.fullmatch(pattern, name) for pattern in all_clients().lasting_users)
    return next((match[1] for match in found if match), name) if len(name) <= _LONGEST_NAME else name


@cache
def any_of(*rows: str) -> re.Pattern[str]:
    """One pattern for all the entries of these rows."""
    return re.compile("|".join(pattern for row in rows for pattern in getattr(all_clients(), row)), re.DOTALL)
