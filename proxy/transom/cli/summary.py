"""What `transom run` says at the end, read from the proxy's log."""

import json
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from transom.cli.terminal import counted

_MOST_LISTED = 3


def summarise(log: Iterable[str], store_flags: list[str]) -> Iterator[str]:
    # Libraries may write to the log too.
    records: list[dict[str, Any]] = [json.loads(line) for line in log if line.startswith('{"time":')]
    # Codex tries a WebSocket first and then uses HTTP, so nothing has failed.
    records = [record for record in records if record.get("error") != "websocket_not_supported"]
    requests = [record for record in records if record["message"] == "request"]
    answered = [record for record in requests if record.get("calls")]
    if not requests:
        yield "No request came. The command may use a provider that is not among those named at the start."
        return
    windows: dict[str, set[int]] = {}
    for record in answered:
        windows.setdefault(record["conversation"], set()).add(record["window"])
    opened = sum(max(numbers) - min(numbers) + 1 for numbers in windows.values())
    yield f"{counted(len(requests), 'request')}, {counted(len(windows), 'conversation')}, {counted(opened, 'window')}."
    if answered:
        received, cached = (sum(record[name] for record in answered) for name in ("received", "cached"))
        forwarded = sum(record["forwarded"] or record["used"] for record in answered)
        yield f"Tokens: {received:,} received, {forwarded:,} forwarded, {cached:,} of those cached."
        longest = Counter(record["conversation"] for record in answered).most_common(1)[0][0]
        yield f"For the details: {shlex.join(['transom', 'show', longest, *store_flags])}"
    if unknown := next((record["model"] for record in answered if record["limit"] is None), None):
        yield f"No limit was known for {unknown}, so nothing could roll over. `transom doctor` says why."
    faults = Counter(
        f"{record['status']} {record.get('error', 'from the upstream')}"
        for record in requests
        if record["status"] >= 400 or "error" in record
    )
    for fault, number in faults.most_common(_MOST_LISTED):
        yield f"{counted(number, 'request')} failed: {fault}."
    yield from list(dict.fromkeys(record["message"] for record in records if record["level"] == "error"))[:_MOST_LISTED]
