"""One round of a plan: the request that goes upstream, and what its answer changes."""

import msgspec
from msgspec.structs import replace

from transom.budget import fragments
from transom.budget.limits import reply_space
from transom.budget.plan import ROOM_WHEN_UNKNOWN, Plan
from transom.budget.prompts import prompts
from transom.budget.situation import Reply
from transom.budget.tools import Search, Toolbox
from transom.budget.view import View
from transom.conversation.steps import MAX_SCALE, Gauge, Quirk, Round, Usage

# Below this many tokens, a report says more of the server's template than of its tokenizer.
_TELLING_SIZE = 2000
_MAX_SEED = 2.0
_MOST_RESULT_TOKENS = 20_000


def next_view(plan: Plan) -> View:
    if plan.tools and not plan.history.is_reply(len(plan.history) - 1):
        _nudge(plan)
    if not plan.tools and not plan.window.opening and not plan.window.cuts:
        plan.note("untouched")
    return plan.view(plan.layout(len(plan.history)), _max_tokens(plan), forbid_calls=plan.last_round)


def is_no_answer(plan: Plan, reply: Reply) -> bool:
    """Whether Transom's tools have spoilt the reply, in which case the plan now keeps the model from them."""
    if plan.last_round and reply.spells_out_a_call(plan.tools):
        plan.adopt(Quirk.NO_TOOLS_TO_FORBID_CALLS)
    # The other way: its max tokens went on a hidden call, and the client would get nothing.
    elif not reply.dropped or reply.calls or reply.text.strip() or plan.last_round or plan.situation.demand.tool_names:
        return False
    plan.forbid_calls, plan.hide_tools = True, Quirk.NO_TOOLS_TO_FORBID_CALLS in plan.quirks
    plan.refresh()
    return True


def observe(plan: Plan, reply: Reply, search: Search) -> None:
    """Takes in the upstream's answer, and runs the hidden calls in it."""
    meter, usage = plan.meter, reply.measured or Usage()
    plan.reasoning = usage.reasoning or sum(meter.count(item.reasoning) for item in reply.items)
    spoken = sum(map(meter.item, reply.items))
    plan.sent = usage.prompt or plan.used
    _anchor(plan, usage, spoken)
    plan.size += spoken
    results: tuple[str | None, ...] = (None,) * len(reply.calls)
    if any(call.name in plan.tools for call in reply.calls):
        results = _run_tools(plan, reply, search)
        plan.size += meter.fragments(results)
    elif not plan.rounds:
        return
    kept = int(plan.reasoning / plan.gauge.scale)
    signed = any(item.signed for item in reply.items)
    messages = tuple(map(msgspec.json.encode, reply.messages))
    answered = Round(messages, spoken + kept, reply.calls, results, (), bool(reply.text.strip()), signed)
    plan.size, plan.reasoning = plan.size + kept, 0
    if reply.goes_on:
        plan.rounds += 1
        plan.said.append(reply.text.strip())
        plan.just_opened, plan.max_tokens_bound = False, None
        plan.add(rounds=(*plan.turn.rounds, answered))
    else:
        plan.add(reply=answered)


def _nudge(plan: Plan) -> None:
    budget, remaining = plan.budget, plan.remaining
    if plan.limits and remaining is not None:
        if remaining <= plan.limits.threshold and not plan.window.reminded:
            plan.add_fragment(fragments.reminder(budget, plan.tools, remaining), reminded=True)
            plan.note("reminder")
        if remaining == 0 and budget.fallback_prompt and not plan.window.fell_back:
            plan.add_fragment(fragments.fallback(budget, plan.tools), fell_back=True)
            plan.note("fallback")
    if plan.situation.rollout_left is not None and not plan.rollout_warned:
        plan.add_fragment(fragments.rollout_notice(plan.situation.rollout_left))
        plan.rollout_warned = True


def _max_tokens(plan: Plan) -> int | None:
    demand, window = plan.situation.demand, plan.context_window
    if not demand.max_tokens or window is None:
        return None
    most = plan.max_tokens_bound or reply_space(window, plan.used)
    works_as_it_is = not plan.tools and not plan.max_tokens_bound and plan.used + demand.max_tokens <= window
    if works_as_it_is or not demand.may_lower_to(most):
        return None
    plan.note("max-tokens")
    return most


def _anchor(plan: Plan, usage: Usage, spoken: int) -> None:
    estimate = plan.base + plan.size
    if plan.situation.window_is_guessed and (window := _truncated_at(plan, usage.prompt)):
        plan.ceiling, plan.seems_truncated = window, True
        plan.refresh()
    # A report under this comes from a server that truncates, counts only uncached tokens, or does not count.
    elif usage.prompt * 2 >= estimate:
        completion = max(0, usage.completion - plan.reasoning) if usage.completion else spoken
        scale = Gauge.of(usage.prompt, estimate).scale
        plan.gauge = Gauge(usage.prompt + completion, estimate + spoken, scale)
        if estimate >= _TELLING_SIZE and scale < MAX_SCALE:
            plan.seed_scale = min(scale, _MAX_SEED)
    elif usage.prompt >= _TELLING_SIZE:
        plan.seems_truncated = True
    if plan.just_opened:
        plan.settled = replace(plan.settled, opened_at=max(usage.prompt, plan.gauge.read(estimate) - spoken))
        plan.add()


def _truncated_at(plan: Plan, reported: int) -> int | None:
    """The window of a server that truncates: its count stalls under a power of two, and ours goes on."""
    if not (plan.match and plan.match.exact and plan.match.step.model == plan.situation.model):
        return None
    before, expected = plan.gauge.used, plan.used
    window = 1 << (max(reported, before * 9 // 10) - 1).bit_length()
    stalled = plan.gauge.estimate and window // 2 < reported <= window < expected and reported < expected * 9 // 10
    if not stalled or window < _TELLING_SIZE or reported - before > (expected - before) // 2 or not plan.last_reply:
        return None
    # Servers drop old reasoning by themselves, and bill media in their own ways.
    newest = map(plan.history.__getitem__, range(plan.last_reply.start, len(plan.history)))
    return None if plan.reasoning or any(item.reasoning or item.media for item in newest) else window


def _run_tools(plan: Plan, reply: Reply, search: Search) -> tuple[str | None, ...]:
    if plan.rounds >= plan.budget.max_hidden_rounds:
        return tuple(prompts().results.exhausted if call.name in plan.tools else None for call in reply.calls)
    window, turn, allowance = plan.window, plan.turn, min(plan.room // 5, _MOST_RESULT_TOKENS)
    toolbox = Toolbox(plan.history, plan.meter, window, search, plan.remaining, allowance, _rollover_refusal(plan))
    results = toolbox.answer(reply.calls)
    if toolbox.rollover_asked:
        plan.pending = "asked"
    saved = turn.saved or bool(toolbox.handoff or (toolbox.notes and window.reminded))
    plan.add(notes=(*turn.notes, *toolbox.notes), handoff=toolbox.handoff or turn.handoff, saved=saved)
    return results


def _rollover_refusal(plan: Plan) -> str | None:
    history, window, results = plan.history, plan.window, prompts().results
    room = plan.limits.room if plan.limits else ROOM_WHEN_UNKNOWN
    if "asked" in plan.rollovers:
        return results.rolled_already
    if window.number > 1 and plan.used - window.opened_at < room // 10:
        return results.too_soon
    # The new window would hold the same first request, or have to cut it.
    if plan.last_reply is None and plan.meter.messages(history, range(history.head, len(history)), ()) > room * 7 // 10:
        return results.too_soon
    return None
