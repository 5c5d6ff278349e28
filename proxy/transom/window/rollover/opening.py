"""A new window's first user message: trail, handoff, notes, ledger, seed."""

from typing import NamedTuple

from transom.history.history import History
from transom.history.items import Call, Role
from transom.history.steps import Handoff, Opening, Round
from transom.window.counting import Meter, level
from transom.window.cutter import Cutter
from transom.window.prompts import escape, prompts, tagged
from transom.window.rollover.trail import Trail

FENCE_OVERHEAD = 12
_ARGUMENT_CHARACTERS = 120


class Allowances(NamedTuple):
    first: int
    request: int
    trail: int
    ledger: int
    leeway: int
    exchange: int = 0
    """For the last exchange, where it cannot stand in the tail as messages."""


def write_opening(cutter: Cutter, start: int, horizon: int, allowances: Allowances, record: str, seed: str) -> Opening:
    entries, media = Trail(cutter, start, horizon, allowances.leeway).quote(
        allowances.first, allowances.request, allowances.trail
    )
    data = [record, ledger(cutter, start, allowances.ledger), quote_exchange(cutter, start, allowances.exchange)]
    sections = [prompts().opening, *entries, *([prompts().data_label, *data] if any(data) else []), seed]
    text = tagged("context_opening", "\n".join(filter(None, sections)))
    return Opening(text, cutter.history.chain[start], horizon, tuple(allowances), record, media)


def frame_size(meter: Meter, seed: str) -> int:
    return FENCE_OVERHEAD + meter.constant("\n".join((prompts().opening, prompts().data_label, seed)))


def quote_handoff(meter: Meter, handoff: Handoff | None, allowance: int) -> str:
    if (
        handoff is None
        or allowance <= FENCE_OVERHEAD
        or not (text := meter.abridged(handoff.text, allowance - FENCE_OVERHEAD))
    ):
        return ""
    return tagged("handoff", escape(text), f' window="{handoff.window}"')


def quote_notes(meter: Meter, notes: dict[str, str], allowance: int) -> str:
    """In full while they fit, smallest first, and the others by name."""
    if not notes or allowance <= FENCE_OVERHEAD:
        return ""
    allowance -= FENCE_OVERHEAD
    names = meter.front(", ".join(notes), allowance)
    spare, whole = allowance - meter.count(names), {}
    for name in sorted(notes, key=lambda name: len(notes[name])):
        if (spare := spare - meter.constant(notes[name]) - FENCE_OVERHEAD) >= 0:
            whole[name] = tagged("note", escape(notes[name]), f' name="{name}"')
    lines = [whole[name] for name in notes if name in whole]
    if rest := [name for name in notes if name not in whole]:
        lines.append(f"Not shown: {meter.front(', '.join(rest), allowance)}")
    return tagged("notes", "\n".join(lines))


def quote_said(meter: Meter, text: str, allowance: int) -> str:
    return tagged("already_told_the_user", escape(meter.abridged(text, max(allowance - FENCE_OVERHEAD, 30))))


def quote_round(meter: Meter, hidden: Round, allowance: int) -> str:
    lines = [
        f"{_one_line(call)} returned:\n{result}" for call, result in zip(hidden.calls, hidden.results, strict=True)
    ]
    return tagged("last_exchange", escape(meter.abridged("\n".join(lines), allowance - FENCE_OVERHEAD)))


def ledger(cutter: Cutter, stop: int, allowance: int) -> str:
    history, lines = cutter.history, list[str]()
    allowance -= FENCE_OVERHEAD
    index, reply_start, results = stop, stop, dict[str, int]()
    while allowance > 0 and (index := history.outline.calling.rfind(1, 0, index)) >= 0:
        if index < reply_start and (reply := history.reply_before(index + 1)):
            reply_start, results = reply.start, _result_ids(history, reply.stop)
        for call in reversed(history[index].calls):
            line = f"#{index} {_one_line(call)}" + (f" → #{results[call.id]}" if call.id in results else "")
            if (allowance := allowance - cutter.meter.count(line) - 1) < 0:
                break
            lines.append(line)
    return tagged("ledger", escape("\n".join(reversed(lines)))) if lines else ""


def exchange_texts(history: History, stop: int) -> dict[int, str]:
    """The last reply before `stop` and its results, as text."""
    reply = history.reply_before(stop)
    texts = {}
    for index in range(reply.start if reply else stop, stop):
        item = history[index]
        if item.role == Role.ASSISTANT:
            texts[index] = item.transcript()
        elif item.results:
            texts[index] = "\n".join(result.text for result in item.results)
    return texts


def quote_exchange(cutter: Cutter, stop: int, allowance: int) -> str:
    texts = exchange_texts(cutter.history, stop) if allowance > FENCE_OVERHEAD else {}
    if not texts:
        return ""
    meter, allowance = cutter.meter, allowance - FENCE_OVERHEAD
    most = max(40, level([meter.constant(text) + 6 for text in texts.values()], allowance) - 6)
    lines = [
        f"#{index} {cutter.history[index].role.name.lower()}: {meter.clip(text, most, index, cutter.reader)}"
        for index, text in texts.items()
    ]
    whole = "\n".join(lines)
    if meter.count(whole) > allowance:
        marker = prompts().some_cut.format(first=min(texts), last=max(texts))
        whole = f"{meter.abridged(whole, allowance - meter.count(marker))}\n{marker}"
    return tagged("last_exchange", escape(whole))


def _one_line(call: Call) -> str:
    arguments = " ".join(call.arguments[: 4 * _ARGUMENT_CHARACTERS].split())
    if len(arguments) > _ARGUMENT_CHARACTERS:
        arguments = arguments[:_ARGUMENT_CHARACTERS] + "…"
    return f"{' '.join(call.name.split())} {arguments}"


def _result_ids(history: History, index: int) -> dict[str, int]:
    ids: dict[str, int] = {}
    while index < len(history) and (results := history[index].results):
        ids.update((result.call_id, index) for result in results)
        index += 1
    return ids
