"""What `transom run` says at the end, read from the proxy's log and its store."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from transom.cli.child import Ending
from transom.cli.outcome import RunSummary, in_words, read_outcome
from transom.cli.terminal import counted
from transom.config import schema
from transom.errors import SetupError
from transom.history.steps import Quirk
from transom.window.actions import REFUSED_WITH_ADDITIONS
from transom.window.inputs import Cause

Record = dict[str, Any]

_MOST_LISTED = 3
_CLIENT_LEFT = 499
# This finds a password in a URL, and a key in a query or in a client's inline settings.
_SECRET = re.compile(r"""://[^/]*@|((?<!env_)key|token|secret|password|authorization|headers)["']?\s*[:=]""", re.I)
_WITHHELD = "AS_BEFORE"
_OVERSTATED = "Alone, the client would have had to shorten its history, so this comparison favours Transom."


def summarise(log: Iterable[str], store: schema.Store, flags: Mapping[str, object], ending: Ending) -> Iterator[str]:
    """`flags` are those that `transom run` was given."""
    # Libraries may write to the log too.
    records: list[Record] = [json.loads(line) for line in log if line.startswith('{"time":')]
    # Codex tries a WebSocket first and then uses HTTP, so nothing has failed.
    records = [record for record in records if record.get("error") != "websocket_not_supported"]
    requests = [record for record in records if record["message"] == "request"]
    answered = [record for record in requests if record.get("calls")]
    if not requests:
        yield "No request came. The command made none, or it uses a provider that was not named at the start."
    elif not any("conversation" in record for record in requests):
        yield f"{counted(len(requests), 'request')} came, and Transom managed no conversation."
    yield from _troubles(records, requests, answered)
    yield from _refused_additions(requests)
    try:
        outcome = read_outcome(store, {record["conversation"] for record in answered})
    except SetupError as error:
        outcome = None
        yield f"The session's cost is not known. {error}"
    if outcome:
        store_flags = {name: flags[name] for name in ("config", "store")}
        yield f"For the details: {_command('show', outcome.conversation, *_written(store_flags))}"
        yield from _outgrown(outcome, answered)
    if ending.resume:
        yield f"To resume through Transom: {_command('run', *_written(flags), '--', *ending.resume)}"
    if outcome:
        is_too_long = any(_outgrows_client(record, ending.compacts_at) for record in answered)
        yield f"{in_words(outcome)} {_OVERSTATED}" if is_too_long else in_words(outcome)


def _outgrows_client(record: Record, compacts_at: int | None) -> bool:
    limits = (record["context_window"], compacts_at) if record["limit"] else ()
    return any(limit and record["received"] > limit for limit in limits)


def _troubles(records: list[Record], requests: list[Record], answered: list[Record]) -> Iterator[str]:
    if without_limit := next((record for record in answered if record["limit"] is None), None):
        yield _why_no_limit(without_limit)
    faults = Counter(
        f"{record['status']} {record.get('error', 'from the upstream')}"
        for record in requests
        if (record["status"] >= 400 or "error" in record) and record["status"] != _CLIENT_LEFT
    )
    for fault, number in faults.most_common(_MOST_LISTED):
        yield f"{counted(number, 'request')} failed: {fault}."
    errors = dict.fromkeys(record["message"] for record in records if record["level"] == "error")
    yield from list(errors)[:_MOST_LISTED]


def _why_no_limit(record: Record) -> str:
    model, window = record["model"], record["context_window"]
    if window is None:
        return f"No limit was known for {model}, so its conversations could not roll over. `transom doctor` says why."
    return (
        f"{model} takes {window:,} tokens, and the system prompt and tools leave too few of them for a conversation. "
        "So its conversations could not roll over. Give the model a larger context window."
    )


def _refused_additions(requests: list[Record]) -> Iterator[str]:
    resent = [record for record in requests if record.get("untouched_because") == REFUSED_WITH_ADDITIONS]
    if resent:
        yield f"The provider refused {counted(len(resent), 'request')} with Transom's additions, and took each without."
    if any(Quirk.NO_OPENING in record.get("quirks", ()) for record in requests):
        yield (
            "Anthropic said that your subscription does not cover a conversation that Transom has shortened, so the "
            "whole history was sent from then on. Use an API key, or start a new session without Transom."
        )
    elif any(Cause.SUBSCRIPTION in record.get("repairs", ()) for record in requests):
        yield (
            "Anthropic said that your subscription does not cover a request that Transom had changed, so it went as "
            "the client sent it. If that goes on, use an API key, or start a new session without Transom."
        )


def _outgrown(outcome: RunSummary, answered: list[Record]) -> Iterator[str]:
    last = next(record for record in reversed(answered) if record["conversation"] == outcome.conversation)
    size = last["received"]
    window = last["context_window"]
    if window and size > window and last["limit"]:
        yield (
            f"This session has about {size:,} tokens, and the model takes {window:,}. "
            "Resume it only through Transom: the client alone would send it all."
        )


def _written(flags: Mapping[str, object]) -> Iterator[str]:
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif value is not None:
            yield f"--{flag}"
            yield str(value)


def _command(*arguments: str) -> str:
    return shlex.join(["transom", *(_WITHHELD if _SECRET.search(argument) else argument for argument in arguments)])
