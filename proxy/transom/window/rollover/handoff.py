"""The round in which Transom asks for a handoff. It extends the last request, which the provider still has cached."""

import json
import re
from collections.abc import Iterator

from msgspec.structs import replace

from transom.history.items import Call, open_calls
from transom.window import fragments
from transom.window.counting import CALL_OVERHEAD
from transom.window.inputs import Reply
from transom.window.limits import reply_space
from transom.window.state import WindowState
from transom.window.view import Answer, Layout, Say, View

_CUT_OFF_TEXT = re.compile(r'"(?:handoff|text)"\s*:\s*"(.*)', re.DOTALL)
_MIN_SPACE = 96
_MOST_STEPS_BACK = 4
# The percentage of the window that a short handoff may reach, since the upstream has counted nearly all of its request.
_FULLEST = 98


def handoff_view(state: WindowState) -> View | None:
    """None if no request of this window has space for it."""
    params, meter = state.params, state.meter
    room = state.limits.room if state.limits else state.room
    ask, pointer = fragments.handoff_request(room // 8), fragments.handoff_pointer()
    wanted = min(max(room // 4, 256), max(params.max_tokens or 4096, 1024)) + params.thinking
    wanted = min(wanted, params.max_tokens or wanted) if params.thinking else wanted

    for layout, size, calls in _places(state):
        others = max(0, len(calls or ()) - 1)
        asking = meter.fragments((ask, *(pointer,) * others)) + others * CALL_OVERHEAD
        space = wanted
        if window := state.context_window:
            estimate = state.base + size + asking
            # What the upstream has not counted, as after a crash, may be a good deal larger than it seems.
            used = state.gauge.read(estimate) + max(0, estimate - asking - state.gauge.estimate) // 8
            space = min(wanted, max(reply_space(window, used), min(window * _FULLEST // 100 - used, 3 * _MIN_SPACE)))
        if space < min(wanted, _MIN_SPACE * (1 if calls is None else 2)) or not all(
            call.takes_text for call in calls or ()
        ):
            continue
        if calls is None:
            layout.append(ask)
        else:
            layout.parts.append(Answer(calls, (*(pointer,) * others, ask)) if calls else Say(ask))
        # A provider that needs markers reads its cache only from one, and the client's are on its newest messages.
        layout.mark_end()
        return state.view(layout, space, handoff=True)
    return None


def _places(state: WindowState) -> Iterator[tuple[Layout, int, tuple[Call, ...] | None]]:
    """Where the ask can go, best first: after the last reply, else at the end of the last request or an earlier one.

    Each comes with its size, and with the calls of the reply that it ends in, or None if it ends in a request.
    """
    history, meter, window, reply = state.history, state.meter, state.window, state.last_reply
    start = window.start or history.head

    def size_at(stop: int) -> int:
        earlier = replace(window, turns=tuple(turn for turn in window.turns if turn.at <= stop))
        return meter.additions(history, earlier) + meter.messages(history, range(start, stop), window.cuts)

    if state.turn.rounds:
        last, layout = state.turn.rounds[-1], state.layout(len(history))
        size = state.size - meter.fragments(last.results + last.fragments)
        # Its results, and the fragments after them, were never sent.
        while not isinstance(layout.parts.pop(), Answer):
            pass
        yield layout, size, last.calls
        layout.parts.pop()
        yield layout, size - last.tokens, None
    elif reply and reply.start >= start:
        layout, calls = state.layout(reply.stop), open_calls([history[index] for index in reply])
        if isinstance(restored := layout.parts[-1], Answer):
            calls = restored.calls
            layout.parts.pop()
        counted = (
            state.match.step if state.match and state.match.exact and state.match.echo.stop == reply.stop else None
        )
        yield layout, counted.size + counted.reasoning if counted else size_at(reply.stop), calls
    for _ in range(_MOST_STEPS_BACK):
        if reply is None or reply.start < start:
            return
        yield state.layout(reply.start), size_at(reply.start), None
        reply = history.reply_before(reply.start)


def read_handoff(state: WindowState, reply: Reply) -> str:
    """Models often answer by calling a tool with it, whatever they are told."""
    texts = [reply.text.rpartition("</think>")[2].strip()]
    for call in reply.calls:
        try:
            given = json.loads(call.arguments) if call.name in state.tools else None
        except (ValueError, RecursionError):
            continue
        if isinstance(given, dict) and isinstance(text := given.get("handoff") or given.get("text"), str):
            texts.append(text.encode(errors="replace").decode().strip())
    for call in reply.dropped:
        if begun := _CUT_OFF_TEXT.search(call.arguments):
            texts.append(begun[1].replace("\\n", "\n").replace('\\"', '"').strip())
    return "\n".join(filter(None, texts))
