"""The log line and the metrics of each request. Neither holds any message text."""

import logging
import os
import sys
import time
import traceback
from contextlib import suppress
from functools import cache
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, multiprocess

from transom.engine.report import Report
from transom.history.proofs import Proof
from transom.lru import Memo
from transom.window.state import Event
from transom.wire.codec import encode

_LATENCY_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0)
_UNKNOWN_IN_A_ROW = 6
_TENANTS_WATCHED = 1000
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


class Observer:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._logs = logging.getLogger("transom").isEnabledFor(logging.INFO)
        self._unknown_runs: Memo[str | None, int] = Memo(_TENANTS_WATCHED)
        self._warned = False

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"transom_{name}", description, labels, registry=self._registry)

        self._requests = counter("requests", "Requests, but for Transom's own pages.", "api", "status")
        self._requests_of = cache(self._requests.labels)
        self._received = counter("tokens_received", "Estimated tokens of the histories that clients sent.")
        self._forwarded = counter("tokens_forwarded", "Prompt tokens of all upstream calls.")
        self._cached = counter("tokens_cached", "Forwarded tokens that the upstream read from its cache.")
        self._rollovers = counter("rollovers", "Windows opened.", "cause")
        self._failed_handoffs = counter("handoffs_failed", "Requests whose tries for a handoff all failed.")
        self._hidden = counter("hidden_rounds", "Upstream calls that Transom answered itself, handoff rounds included.")
        self._repairs = counter("repairs", "Refused requests that were sent again in another form.", "cause")
        self._unknown = counter("unknown_histories", "Requests with earlier replies, of which none was recognised.")
        self.store_failures = counter("store_failures", "Failed reads and writes of the store.")
        self._latency = Histogram(
            "transom_added_latency_seconds",
            "The time that a managed request spent outside its upstream calls.",
            buckets=_LATENCY_BUCKETS,
            registry=self._registry,
        )

    def exposition(self) -> bytes:
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return generate_latest(self._registry)
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return generate_latest(registry)

    def request(self, report: Report) -> None:
        self._requests_of(report.api, report.status).inc()
        line: dict[str, Any] = {"time": time.time_ns() // 10**6 / 1000, "level": "info", "message": "request"}
        line |= {
            "api": report.api,
            "tenant": report.tenant,
            "status": report.status,
            "ms": round(report.seconds * 1000, 1),
        }
        if report.error:
            line["error"] = report.error
        if report.conversation:
            self._count(report)
            line |= _managed(report)
        if self._logs:
            # The logging module would cost as much as a tenth of a small request.
            with suppress(OSError):
                sys.stderr.write(encode(line).decode() + "\n")

    def _count(self, report: Report) -> None:
        self._latency.observe(report.added_seconds)
        if report.calls:
            self._received.inc(report.received)
            self._forwarded.inc(report.billed.prompt or report.used)
        if report.billed.cached:
            self._cached.inc(report.billed.cached)
        if hidden := report.calls - report.delivered:
            self._hidden.inc(hidden)
        if report.proof is Proof.UNKNOWN:
            self._unknown.inc()
        if report.proof is not Proof.NEW and not self._warned:
            self._watch_unknown(report)
        if Event.HANDOFF_FAILED in report.events:
            self._failed_handoffs.inc()
        for cause in report.rollovers:
            self._rollovers.labels(cause).inc()
        for repair in report.repairs:
            self._repairs.labels(repair).inc()

    def _watch_unknown(self, report: Report) -> None:
        """Runs are counted for all tenants together too, since a key that rotates is a new tenant each time."""
        for tenant in (report.tenant, None):
            if report.proof is not Proof.UNKNOWN:
                self._unknown_runs.pop(tenant, None)
            elif self._unknown_runs.keep(tenant, self._unknown_runs.get(tenant, 0) + 1) >= _UNKNOWN_IN_A_ROW:
                self._warned = True
        if self._warned:
            logging.getLogger("transom").warning(_UNRECOGNISED)


def _managed(report: Report) -> dict[str, Any]:
    reading = report.reading()
    line = {
        "added_ms": round(report.added_seconds * 1000, 2),
        "model": report.model,
        "conversation": report.conversation,
        "proof": report.proof,
        "window": report.window,
        "context_window": report.context_window,
        "used": report.used,
        "limit": reading.limit,
        "received": report.received,
        "forwarded": report.billed.prompt,
        "cached": report.billed.cached,
        "calls": report.calls,
        "events": reading.events,
    }
    notes = {
        "repairs": report.repairs,
        "waited_for_handoff": report.waited_for_handoff,
        "prepares_handoff": report.prepares_handoff,
        "untouched_because": report.untouched_because,
        "note": "the client compacted its history" if report.compacted else "",
    }
    return line | {name: value for name, value in notes.items() if value}
