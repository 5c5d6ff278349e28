"""The signs of a request that was too large, from a server that does not refuse it."""

from transom.history.items import Role
from transom.window.actions import Stall
from transom.window.inputs import Reply
from transom.window.state import TELLING_SIZE, WindowState, reasoning_tokens

# The least growth, in tokens, whose absence from a report is no accident of counting.
_TELLING_GROWTH = 50


def means_overflow(state: WindowState, reply: Reply | None) -> bool:
    """Whether a 200 stands for a refusal. None is an answer that holds no reply at all."""
    if reply and reply.overflowed:
        return True
    if reply and (reply.calls or reply.dropped or reply.text.strip() or any(item.reasoning for item in reply.items)):
        return False
    if not state.inputs.window_is_guessed or state.used <= max(state.capacity.accepted, TELLING_SIZE):
        return False
    # A model may also end its turn with nothing to say. Far below a guessed window, that is the likelier cause.
    has_run = reply and reply.usage and reply.usage.prompt and reply.usage.completion
    return not has_run or state.used * 2 >= (state.inputs.context_window or 0)


def stall(state: WindowState, reply: Reply) -> Stall | None:
    """A count that has stopped growing, while the request goes on, is that of a server which truncates."""
    match, history, gauge = state.match, state.history, state.gauge
    if not (state.inputs.window_is_guessed and match and match.exact and gauge.estimate and not gauge.unreported):
        return None
    reported, expected = reply.measured.prompt if reply.measured else 0, state.used
    growth, shortfall = expected - gauge.used, expected - reported
    is_largest = expected > state.capacity.accepted and reported * 2 > state.capacity.accepted
    if reported < TELLING_SIZE or not is_largest or shortfall < max(_TELLING_GROWTH, growth // 2):
        return None
    # Servers drop old reasoning by themselves, and bill media in their own ways.
    turn = map(history.__getitem__, range(max(0, history.roles.rfind(Role.USER, 0, match.echo.start)), len(history)))
    if match.step.reasoning or reasoning_tokens(reply, state.meter) or any(one.reasoning or one.media for one in turn):
        return None
    most = max(reported, state.capacity.accepted)
    power_of_two = 1 << (most * 31 // 32 - 1).bit_length()
    if most * 8 >= power_of_two * 7 and power_of_two < expected:
        return Stall(power_of_two)
    # At any other size one low count may be a change of tokenizer, as behind a router. A second one is not.
    if reported > state.capacity.accepted:
        return None
    return Stall(most if gauge.stalls else None)
