"""The log line, the metrics and the span of each request. None holds any message text."""

import logging
import sys
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transom.config.schema import Config
from transom.engine.report import Report
from transom.errors import SetupError
from transom.history.match import Proof
from transom.lru import Memo
from transom.server.metrics import Metrics
from transom.wire.codec import encode

if TYPE_CHECKING:
    from transom.server.tracing import Tracing

_UNKNOWN_IN_A_ROW = 6
_TENANTS_WATCHED = 1000
_NOTES = ("repairs", "waited_for_handoff", "prepares_handoff", "untouched_because", "quiet_because")
_UNRECOGNISED = (
    "Histories keep arriving that Transom does not recognise, so they get no notes and no handoff. Have the client "
    "send the replies back as it got them, and a session header: x-transom-session, or one that is named in "
    "[server] session_headers."
)


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": round(record.created, 3),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        if record.exc_info and record.exc_info[0]:
            # An exception's own text may quote a message, so only its type and place are kept.
            line["exception"] = record.exc_info[0].__name__
            line["traceback"] = traceback.format_tb(record.exc_info[2])
        return encode(line).decode()


def set_up_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("transom").setLevel(level.upper())


def open_tracing(config: Config) -> "Tracing | None":
    if not config.server.otlp_endpoint:
        return None
    try:
        from transom.server.tracing import Tracing
    except ImportError:
        raise SetupError(
            "server.otlp_endpoint: spans need the extra transom[otel]. Install Transom again with it, such as by "
            "`pip install '.[otel]'` in its checkout, or remove the setting."
        ) from None
    return Tracing(config.server.otlp_endpoint)


class Observer:
    def __init__(self, config: Config, metrics_folder: Path | None) -> None:
        self.metrics, self.tracing = Metrics(config, metrics_folder), open_tracing(config)
        self._log = logging.getLogger("transom")
        self._unknown_runs: Memo[str | None, int] = Memo(_TENANTS_WATCHED)
        self._warned = False

    def request(self, report: Report) -> None:
        self.metrics.request(report)
        if self.tracing:
            self.tracing.end(report)
        if report.proof is not Proof.NEW and not self._warned and (self._unknown_runs or report.proof is Proof.UNKNOWN):
            self._watch_unknown(report)
        if self._log.isEnabledFor(logging.INFO):
            try:
                # The logging module would cost as much as a tenth of a small request.
                sys.stderr.write(encode(_line(report)).decode() + "\n")
            except OSError:
                return

    def _watch_unknown(self, report: Report) -> None:
        """Runs are counted for all tenants together too, since a key that rotates is a new tenant each time."""
        for tenant in (report.tenant, None):
            if report.proof is not Proof.UNKNOWN:
                self._unknown_runs.pop(tenant, None)
            elif self._unknown_runs.keep(tenant, self._unknown_runs.get(tenant, 0) + 1) >= _UNKNOWN_IN_A_ROW:
                self._warned = True
        if self._warned:
            self._log.warning(_UNRECOGNISED)


def _line(report: Report) -> dict[str, Any]:
    line: dict[str, Any] = {
        "time": time.time_ns() // 10**6 / 1000,
        "level": "info",
        "message": "request",
        "api": report.api,
        "tenant": report.tenant,
        "status": report.status,
        "ms": int(report.seconds * 10_000) / 10,
    }
    if report.error:
        line["error"] = report.error
    if not report.conversation:
        return line
    line |= {
        "added_ms": int(report.added_seconds * 100_000) / 100,
        "model": report.model,
        "conversation": report.conversation,
        "proof": report.proof,
        "window": report.window,
        "context_window": report.context_window,
        "used": report.used,
        "limit": report.limits.limit if report.limits else None,
        "received": report.received,
        "forwarded": report.billed.prompt,
        "cached": report.billed.cached,
        "calls": report.calls,
        "events": report.reading().events if report.rollovers else report.events,
    }
    for name in _NOTES:
        if value := getattr(report, name):
            line[name] = value
    if report.compacted:
        line["note"] = "the client compacted its history"
    return line
