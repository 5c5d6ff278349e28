"""When a plan rolls over, and its passage to the fresh window."""

from msgspec.structs import replace

from transom.budget import fragments, windows
from transom.budget.limits import reply_space
from transom.budget.plan import Plan
from transom.budget.rollover import Rollover
from transom.budget.steady import steady
from transom.budget.tools import remaining_text
from transom.conversation.history import SIGNED
from transom.conversation.items import Role
from transom.conversation.steps import Gauge, Handoff, Window

_WINDOWS_LISTED = 50
_MOST_TRAIL = 20_000


def can_roll_over(plan: Plan) -> bool:
    return bool(plan.last_reply or plan.turn.rounds)


def rollover_due(plan: Plan) -> str:
    """Its cause, or nothing."""
    limits, demand = plan.limits, plan.situation.demand
    if plan.pending or plan.just_opened or limits is None or not can_roll_over(plan):
        return plan.pending
    if limits.is_spent(plan.used, buffered=bool(plan.tools and (plan.parent or plan.rounds))):
        return "limit"
    if limits.window and 0 < demand.thinking < (demand.max_tokens or 0):
        afterwards = reply_space(limits.window, limits.base + limits.room * 6 // 10)
        if reply_space(limits.window, plan.used) <= demand.thinking < afterwards:
            return "max-tokens"
    return ""


def is_adrift(plan: Plan) -> bool:
    """The model has not seen this window up to its last reply: no step leads here, or only an old one."""
    if plan.rounds or plan.last_reply is None:
        return False
    if plan.match is None:
        return True
    stop = plan.last_reply.stop
    start = min(plan.match.echo.stop, stop)
    return plan.history.roles.count(Role.ASSISTANT, start, stop) > 3 or plan.history.weight(start, stop) > plan.room


def in_signed_exchange(plan: Plan) -> bool:
    """A tool exchange is open, and rests on signed reasoning that a change of prefix would void."""
    history, reply = plan.history, plan.last_reply
    if reply is None or not history.has_calls(reply):
        return False
    hidden = (one for turn in plan.settled.turns for one in (*turn.rounds, turn.reply))
    return history.outline.signed.find(SIGNED, plan.window.start) >= 0 or any(one and one.signed for one in hidden)


def roll_over(plan: Plan, cause: str, handoff: str) -> None:
    history, scale = plan.history, plan.gauge.scale
    old = replace(plan.window, handoff=Handoff(handoff, plan.window.number)) if handoff else plan.window
    last = plan.turn.rounds[-1] if plan.turn.rounds else None
    hidden = replace(last, fragments=()) if last and (cause != "asked" or last.spoke) else None
    # A client that trims its history on every request does not open a new window each time.
    again = cause == "compacted" and plan.parent and "rollover:compacted" in plan.parent.reading.events
    adrift, quoted = cause == "compacted" or is_adrift(plan), in_signed_exchange(plan)
    engaged = plan.can_take_tools and bool(old.tools or not plan.situation.demand.steers_tools)

    plan.gauge = Gauge(plan.gauge.overhead, 0, scale)
    plan.open(windows.empty(plan.situation, old.thread, old.number + (not again), engaged, scale))
    fresh = None
    if adrift and not quoted:
        # On unscaled figures, since the scale moves with every report.
        limits = plan.situation.limits(plan.context_window, plan.base)
        fresh = steady(_rollover(plan, old, limits.room if limits else plan.room, 1.0), plan.room * 8 // 10)
    fresh = fresh or _rollover(plan, old, plan.room, scale).fresh(cause != "asked", hidden, plan.said, quoted)
    unrestored = not fresh.turns and any(turn.reply and turn.at >= fresh.start for turn in old.turns)
    plan.rewrite(
        start=fresh.start,
        anchor=history.digests[fresh.start - 1],
        earlier_starts=old.earlier_starts
        if again
        else (*old.earlier_starts, min(old.start, fresh.start))[-_WINDOWS_LISTED:],
        opening=fresh.opening,
        signed_from=len(history),
        reasoning_from=len(history) if unrestored else old.reasoning_from,
        turns=fresh.turns,
        cuts=fresh.cuts,
        notes=old.notes,
        handoff=old.handoff,
    )
    plan.size = plan.meter.messages(history, range(fresh.start, len(history)), fresh.cuts)
    plan.size += plan.meter.additions(history, plan.window)
    plan.said = plan.said[-1:] if fresh.carried else []
    if carried := fresh.carried:
        plan.size += plan.meter.round(carried)
        left = remaining_text(plan.remaining)
        results = (
            left if (call.name,) == plan.tools[:1] else text
            for call, text in zip(carried.calls, carried.results, strict=True)
        )
        plan.add(rounds=(replace(carried, results=tuple(results)),))
    plan.just_opened, plan.pending, plan.max_tokens_bound = True, "", None
    plan.rollovers.append(cause)
    plan.note("rollover")
    if fresh.cuts:
        plan.note("cut")


def _rollover(plan: Plan, old: Window, room: int, scale: float) -> Rollover:
    def allowance(setting: int | None, default: int) -> int:
        return default if setting is None else int(setting / scale)

    budget = plan.budget
    trail_max = allowance(budget.user_trail_max_tokens, min(room // 10, int(_MOST_TRAIL / scale)))
    tail_max = allowance(budget.tail_max_tokens, room * 15 // 100)
    return Rollover(plan.scene(room, scale), old, room, trail_max, tail_max, fragments.seed(budget, plan.tools))
