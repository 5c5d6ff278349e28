"""What to try next when the upstream refuses a request. No remedy is tried twice, except for rolling over."""

from collections.abc import Callable

from transom.budget.limits import reply_space
from transom.budget.plan import Plan
from transom.budget.refusal import Cause, Refusal
from transom.budget.turnover import can_roll_over, in_signed_exchange, rollover_due
from transom.conversation.steps import Gauge, Quirk

MAX_REPAIRS = 6


Remedy = Callable[[Plan, Refusal], bool]


def repair(plan: Plan, refusal: Refusal) -> bool:
    """Whether the plan has changed, so that another try is worth making."""
    return any(remedy(plan, refusal) for remedy in _REMEDIES.get(refusal.cause, ()))


def _quirk(quirk: Quirk, applies: Callable[[Plan], object]) -> Remedy:
    return lambda plan, _: bool(applies(plan)) and plan.adopt(quirk)


def _overflow(plan: Plan, refusal: Refusal) -> bool:
    demand, limit, estimate = plan.situation.demand, refusal.limit, plan.base + plan.size
    believed = plan.used
    prompt = refusal.prompt_tokens
    if limit and not prompt and not refusal.output_counts and believed + (demand.max_tokens or 0) < limit:
        prompt = limit
    if prompt and prompt * 2 >= estimate:
        plan.gauge = Gauge(prompt, estimate, max(plan.gauge.scale, Gauge.of(prompt, estimate).scale))
    if limit:
        plan.situation.context_window = min(limit, plan.situation.context_window or limit)
        plan.refresh()
        space = reply_space(limit, plan.used)
        if demand.may_lower_to(space) and not plan.max_tokens_bound and not rollover_due(plan):
            plan.max_tokens_bound = space
            return True
    if not can_roll_over(plan) or (plan.last_reply is None and plan.just_opened):
        return _disengage(plan, "a first request is never cut, and this one is too large with Transom's additions")
    if not limit or plan.just_opened:
        guessed, plan.ceiling = plan.ceiling, believed * 3 // 4
        plan.refresh()
        if plan.limits is None:
            plan.ceiling = guessed
            plan.refresh()
            if plan.just_opened:
                return _disengage(plan, "the window has no room for Transom's tools")
    if plan.limits is None and plan.context_window:
        return False
    plan.pending = "overflow"
    return True


def _disengage(plan: Plan, because: str) -> bool:
    if not plan.window.tools:
        return False
    plan.disengage(because)
    return True


def _without_tools(plan: Plan, refusal: Refusal) -> bool:
    return bool(plan.tools) and plan.adopt(Quirk.NO_TOOLS) and _disengage(plan, f"the upstream refused {refusal.cause}")


def _without_calls(plan: Plan, _: Refusal) -> bool:
    """A server that has taken the tools before is choking on one call of them, not on the tools."""
    accepted = plan.rounds or (plan.parent and plan.parent.model == plan.situation.model and not plan.rewritten)
    if not (accepted and plan.tools) or plan.last_round or plan.situation.demand.tool_names:
        return False
    plan.forbid_calls = True
    return True


def _inline(plan: Plan, _: Refusal) -> bool:
    was_developer, plan.developer = plan.developer, False
    return was_developer and bool(plan.tools) and plan.adopt(Quirk.INLINE)


def _fill_reasoning(plan: Plan, refusal: Refusal) -> bool:
    quirk = Quirk.FILL_SIGNATURE if refusal.wants_signature else Quirk.FILL_REASONING
    return bool(plan.tools or plan.window.opening) and plan.adopt(quirk)


def _drop_reasoning(plan: Plan, _: Refusal) -> bool:
    if not (plan.tools or plan.window.opening or plan.window.cuts or plan.parent is None):
        return False
    if not plan.just_opened and (in_signed_exchange(plan) or any(hidden.signed for hidden in plan.turn.rounds)):
        plan.pending = "reasoning"
    elif plan.window.reasoning_from < len(plan.history) and plan.last_reply:
        plan.rewrite(reasoning_from=len(plan.history))
    else:
        return False
    return True


_REMEDIES: dict[Cause, tuple[Remedy, ...]] = {
    Cause.OVERFLOW: (_overflow,),
    Cause.TOOLS: (_without_calls, _without_tools),
    Cause.TOOL_CHOICE: (_quirk(Quirk.NO_TOOL_CHOICE, lambda plan: plan.last_round), _without_tools),
    Cause.ROLE: (_inline, _without_tools),
    Cause.ROLE_ORDER: (_inline, _without_tools),
    Cause.REASONING_MISSING: (_fill_reasoning, _without_tools),
    Cause.REASONING_INVALID: (_drop_reasoning, _without_tools),
    Cause.STREAM_OPTIONS: (_quirk(Quirk.NO_STREAM_USAGE, lambda plan: plan.situation.demand.stream),),
    Cause.INCLUDE: (_quirk(Quirk.NO_INCLUDE, lambda plan: plan.tools),),
}
