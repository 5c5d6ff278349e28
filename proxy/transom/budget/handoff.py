"""The round in which Transom asks for a handoff. It extends the last request, which the provider still has cached."""

import json

from transom.budget import fragments
from transom.budget.meter import CALL_OVERHEAD
from transom.budget.plan import Plan
from transom.budget.situation import Reply
from transom.budget.turnover import is_adrift
from transom.budget.view import Answer, Layout, Say, View

_MIN_SPACE = 96
# A percentage of the window. Nearly all of this request was counted by the upstream, so a small margin will do.
_FULLEST = 98


def wants_handoff(plan: Plan, cause: str) -> bool:
    seen_by_model = cause != "compacted" and not is_adrift(plan) and not plan.just_opened
    return plan.budget.ask_for_handoff and seen_by_model and not plan.window.saved


def handoff_view(plan: Plan) -> View | None:
    """None if not even the last request has space for it."""
    history, demand, meter = plan.history, plan.situation.demand, plan.meter
    room = plan.limits.room if plan.limits else plan.room
    ask, pointer = fragments.handoff_request(room // 8), fragments.handoff_pointer()
    wanted = min(max(room // 4, 256), max(demand.max_tokens or 4096, 1024)) + demand.thinking
    wanted = min(wanted, demand.max_tokens or wanted) if demand.thinking else wanted

    def space(size: int, others: int) -> int:
        if plan.context_window is None:
            return wanted
        asking = meter.fragments((ask, *(pointer,) * others)) + others * CALL_OVERHEAD
        return min(wanted, plan.context_window * _FULLEST // 100 - plan.gauge.read(plan.base + size + asking))

    if plan.turn.rounds:
        last = plan.turn.rounds[-1]
        calls, reply_size = last.calls, last.tokens
        size = plan.size - meter.fragments(last.results + last.fragments)
        layout = plan.layout(len(history))
    else:
        reply = plan.last_reply
        if reply is None or reply.start < plan.window.start:
            return None
        calls = tuple(call for index in reply for call in history[index].calls)
        reply_size = meter.messages(history, reply, plan.window.cuts)
        unanswered = meter.messages(history, range(reply.stop, len(history)), plan.window.cuts)
        size = plan.size - unanswered - meter.fragments(plan.turn.fragments)
        if plan.match and plan.match.exact and plan.match.echo.stop == reply.stop:
            size = plan.match.step.size + plan.match.step.reasoning
        layout = plan.layout(reply.stop)

    _drop_after_reply(layout)
    restored = layout.parts[-1] if isinstance(layout.parts[-1], Answer) else None
    calls = restored.calls if restored else calls
    if (tokens := space(size, max(0, len(calls) - 1))) >= min(wanted, 2 * _MIN_SPACE):
        if restored:
            layout.parts.pop()
        layout.parts.append(Answer(calls, (*(pointer,) * (len(calls) - 1), ask)) if calls else Say(ask))
    elif (tokens := space(size - reply_size, 0)) >= _MIN_SPACE:
        if plan.turn.rounds or plan.last_reply is None:
            del layout.parts[-2:]
        else:
            layout = plan.layout(plan.last_reply.start)
        layout.append(ask)
    else:
        return None
    return plan.view(layout, tokens, handoff=True)


def read_handoff(plan: Plan, reply: Reply) -> str:
    """Models often answer by calling a tool with it, whatever they are told."""
    texts = [reply.text.rpartition("</think>")[2].strip()]
    for call in reply.calls:
        try:
            given = json.loads(call.arguments) if call.name in plan.tools else None
        except (ValueError, RecursionError):
            continue
        if isinstance(given, dict) and isinstance(text := given.get("handoff") or given.get("text"), str):
            texts.append(text.encode(errors="replace").decode().strip())
    return "\n".join(filter(None, texts))


def _drop_after_reply(layout: Layout) -> None:
    """Fragments that were meant to follow the last round were never sent."""
    while isinstance(layout.parts[-1], Say):
        layout.parts.pop()
