"""The counts behind `/metrics`. They are plain numbers, since a client library's locks would slow each request."""

import asyncio
import logging
import os
import secrets
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from msgspec import json
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

from transom.config.schema import Config
from transom.engine.handoffs import Outcome
from transom.engine.report import Report
from transom.history.match import Proof
from transom.window.actions import Event

_MOST_MODELS, _LONGEST_MODEL = 100, 128
_OTHER_MODELS = "other"
_HOW_TO_SEE_MODELS = b"# For metrics by model, send the token that `transom ui` prints as a bearer token.\n"
_SHARE_SECONDS = 1
_LATENCY = "added_latency_seconds"
_LATENCY_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0)
_TOKEN_KINDS = {
    "received": "Estimated tokens of the histories that clients sent.",
    "forwarded": "Prompt tokens of all upstream calls.",
    "cached": "Forwarded tokens that the upstream read from its cache.",
    "completion": "Completion tokens of all upstream calls.",
}
# Each counter's description, and then its labels.
_COUNTERS = {
    "requests": ("Requests, but for Transom's own pages.", "api", "status"),
    **{f"tokens_{kind}": (description,) for kind, description in _TOKEN_KINDS.items()},
    "rollovers": ("Windows opened.", "cause"),
    "handoffs_failed": ("Requests whose tries for a handoff all failed.",),
    "hidden_rounds": ("Upstream calls that Transom answered itself, handoff rounds included.",),
    "repairs": ("Refused requests that were sent again in another form.", "cause"),
    "unknown_histories": ("Requests with earlier replies, of which none was recognised.",),
    "store_failures": ("Failed reads and writes of the store.",),
    "model_requests": ("Managed requests.", "model", "status"),
    "model_tokens": ("The tokens of managed requests.", "model", "kind"),
    "model_rollovers": ("Windows opened.", "model", "cause"),
    "model_handoffs": ("What became of asking for handoffs.", "model", "outcome"),
    "model_recalls": ("Requests that got passages from earlier windows.", "model"),
}

_Counts = defaultdict[tuple[str | int, ...], float]
"""By a metric's name and the values of its labels."""


class _Families(NamedTuple):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class Metrics:
    """Workers report together through files in `folder`. One that has died leaves its file, so no counter falls."""

    def __init__(self, config: Config, folder: Path | None) -> None:
        self._counts: _Counts = defaultdict(float)
        self._file = folder and folder / f"{secrets.token_hex(8)}.json"
        self._written = b""
        self._models: set[str] = set()
        self.configured = config.models

    def request(self, report: Report) -> None:
        counts = self._counts
        counts["requests", report.api, report.status] += 1
        if not report.conversation:
            return
        model, billed = report.model, report.billed
        if model not in self._models:
            model = self._label(model, report.calls > 0)
        counts["model_requests", model, report.status] += 1
        counts[_LATENCY, bisect_left(_LATENCY_BUCKETS, report.added_seconds)] += 1
        counts[_LATENCY, "sum"] += report.added_seconds
        if report.calls:
            counts["model_tokens", model, "received"] += report.received
            counts["model_tokens", model, "forwarded"] += billed.prompt or report.used
            counts["model_tokens", model, "cached"] += billed.cached
            counts["model_tokens", model, "completion"] += billed.completion
        if hidden := report.calls - report.delivered:
            counts["hidden_rounds",] += hidden
        if report.proof is Proof.UNKNOWN:
            counts["unknown_histories",] += 1
        if report.events:
            counts["handoffs_failed",] += Event.HANDOFF_FAILED in report.events
            counts["model_recalls", model] += Event.RECALL in report.events
        for cause in report.rollovers:
            counts["model_rollovers", model, cause] += 1
        for repair in report.repairs:
            counts["repairs", repair] += 1

    def handoff(self, model: str, outcome: Outcome) -> None:
        is_answered = outcome not in (Outcome.FAILED, Outcome.PREPARING_FAILED)
        self._counts["model_handoffs", self._label(model, is_answered), outcome] += 1

    def store_failure(self) -> None:
        self._counts["store_failures",] += 1

    def _label(self, model: str, is_answered: bool) -> str:
        """Clients choose the names, so only those of the config, and the first that an upstream answers, get one."""
        is_plain = 0 < len(model) <= _LONGEST_MODEL and model.isprintable()
        if model in self.configured or (is_answered and is_plain and len(self._models) < _MOST_MODELS):
            self._models.add(model)
        return model if model in self._models else _OTHER_MODELS

    async def share_forever(self) -> None:
        try:
            while self._file:
                await asyncio.sleep(_SHARE_SECONDS)
                self._share()
        finally:
            self._share()

    def _share(self) -> None:
        if self._file and (data := json.encode(list(self._counts.items()))) != self._written:
            try:
                self._file.with_suffix(".new").write_bytes(data)
                os.replace(self._file.with_suffix(".new"), self._file)
            except OSError as error:
                logging.getLogger("transom").warning("This worker's metrics cannot be shared: %s.", error.strerror)
            self._written = data

    def exposition(self, by_model: bool) -> bytes:
        families = [one for one in self._families() if by_model or not one.name.startswith("transom_model_")]
        return (b"" if by_model else _HOW_TO_SEE_MODELS) + generate_latest(_Families(families))

    def _families(self) -> Iterator[Metric]:
        counts = self._of_all_workers()
        for (name, *labels), value in list(counts.items()):
            if name == "model_tokens":
                counts[f"tokens_{labels[1]}",] += value
            elif name == "model_rollovers":
                counts["rollovers", labels[1]] += value
        for name, (description, *label_names) in _COUNTERS.items():
            family = CounterMetricFamily(f"transom_{name}", description, labels=label_names)
            for key in [key for key in counts if key[0] == name] if label_names else [(name,)]:
                family.add_metric([str(label) for label in key[1:]], counts[key])
            yield family
        bounds = [*map(str, _LATENCY_BUCKETS), "+Inf"]
        buckets = zip(bounds, accumulate(counts[_LATENCY, at] for at in range(len(bounds))), strict=True)
        description = "The time that a managed request spent outside its upstream calls."
        yield HistogramMetricFamily(f"transom_{_LATENCY}", description, list(buckets), counts[_LATENCY, "sum"])

    def _of_all_workers(self) -> _Counts:
        counts = self._counts.copy()
        if self._file:
            # The next scrape may reach another worker, which must not show less.
            self._share()
            for file in set(self._file.parent.glob("*.json")) - {self._file}:
                for key, value in json.decode(file.read_bytes()):
                    counts[tuple(key)] += value
        return counts
