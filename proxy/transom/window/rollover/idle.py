"""Rolling over after a pause that outlasts the provider's prompt cache.

The request after such a pause pays to write its whole window to the cache again, and a new window is smaller. But a
handoff is cheap only while the cache holds, so it is asked for shortly before the cache expires. That call renews the
cache. A request that comes while the renewed cache holds goes on in its window, and a later one opens the next.

Every function here is given the time, so `transom replay` applies the same rule to the times in a file.
"""

from transom.cost import Prices
from transom.history.steps import Handoff, Pause, Prepared, Source, Usage
from transom.window.actions import NextWindow, RolloverCause
from transom.window.form import Form
from transom.window.inputs import Reply
from transom.window.rollover.next_window import next_window
from transom.window.rollover.outlook import Wait, weigh
from transom.window.rollover.sections import Section, most_for
from transom.window.state import WindowState

_SECONDS_AHEAD = 30
# Many pauses end sooner, or never, and their handoffs are wasted. The pauses that use theirs must pay for those too.
_LEAST_RETURN = 3
_USUAL_HANDOFF_TOKENS = 2000


def may_pause(state: WindowState, reply: Reply) -> bool:
    """Whether a handoff after this reply could be read from the cache, and be used by the next request."""
    if not state.budget.ask_for_handoff or state.progress.form is Form.AS_SENT:
        return False
    # A client that was recognised only by an older reply will not be recognised by this one either.
    if state.unseen or state.last_reply != state.history.reply_before(len(state.history)):
        return False
    hit_before = state.parent is not None and state.parent.reading.billed.cached > 0
    return hit_before or (reply.usage is not None and reply.usage.cached > 0)


def pause_after(state: WindowState, prepared: Prepared, prices: Prices, began: float, now: float) -> Pause:
    """The cache's lifetime runs from when the request `began`, and not from the end of its reply."""
    lifetime = prices.lifetime or state.budget.cache_seconds
    lapses = began + lifetime
    asked = now if state.progress.prepares_handoff else max(now, lapses - min(_SECONDS_AHEAD, lifetime / 2))
    return Pause(prepared, asked, lapses, asked + lifetime)


def is_worth_asking(state: WindowState, prices: Prices) -> bool:
    """It builds the next window, which takes time in proportion to the history. So it is called only in a pause."""
    tokens = min(_USUAL_HANDOFF_TOKENS, most_for(Section.HANDOFF, state.room))
    stand_in = Handoff("word " * tokens, state.window.number, len(state.history))
    fresh = next_window(state, RolloverCause.IDLE, stand_in, ())
    # Every window has the base, so no rollover can make that part smaller.
    size = state.meter.window(state.history, fresh.window)
    if 2 * size >= state.size:
        return False
    new_prompt = state.gauge.for_new_window().read(state.base + size)
    saving = prices.of_input(Usage(state.used)) - prices.of_input(Usage(new_prompt))
    ask = Usage(state.used, min(state.used, state.progress.sent), tokens)
    return saving >= _LEAST_RETURN * (prices.of_input(ask) + prices.of_output(ask))


def window_after_pause(state: WindowState, handoff: Handoff, sources: tuple[Source, ...] | None) -> NextWindow | None:
    """None if the new window would cost the request some of its input, or would be no smaller."""
    outlook = weigh(state)
    if outlook.would_cut_what_may_fit or outlook.wait is Wait.DROPS_PASTE:
        return None
    fresh = next_window(state, RolloverCause.IDLE, handoff, sources)
    return fresh if state.meter.window(state.history, fresh.window) < state.size else None
