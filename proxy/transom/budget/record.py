"""Turning a finished plan into a step."""

from collections.abc import Sequence

from msgspec.structs import replace

from transom.budget.plan import Plan
from transom.conversation.items import Item
from transom.conversation.proofs import Claimant, trace
from transom.conversation.steps import Lineage, Reading, Step, Usage, Window


def reading(plan: Plan, billed: Usage, calls: int) -> Reading:
    history, used = plan.history, plan.used
    received = plan.sent - int((plan.base - plan.client_base) * plan.gauge.scale)
    if received <= 0 or plan.window.opening or plan.window.cuts:
        received = int((plan.client_base + history.weight(history.head, len(history))) * plan.gauge.scale)
    return Reading(
        window=plan.window.number,
        used=used,
        limit=plan.limits.limit if plan.limits else None,
        received=received,
        billed=billed,
        calls=calls,
        proof=plan.match.proof if plan.match else "unknown" if plan.last_reply else "new",
        events=(*plan.events, *(f"rollover:{cause}" for cause in plan.rollovers)),
        untouched_because=plan.untouched_because,
    )


def make_step(
    plan: Plan,
    who: Claimant,
    forerunner: Lineage | None,
    echo: Sequence[Item],
    step_id: int,
    conversation: str,
    how: Reading,
) -> tuple[Step, list[int], Window]:
    """The step for a reply that the client got as `echo`, its keys, and its window."""
    parent = plan.parent
    lineage, keys = trace(who, plan.history, echo, parent.lineage if parent else forerunner)
    turn = replace(plan.turn, span=lineage.span, echo=lineage.echo) if plan.has_turn else None
    step = Step(
        id=step_id,
        conversation=conversation,
        model=plan.situation.model,
        lineage=lineage,
        gauge=plan.gauge,
        size=plan.size,
        reading=how,
        parent=parent.id if parent else 0,
        link=0 if plan.rewritten or not parent else parent.id if parent.holds_something else parent.link,
        window=plan.settled if plan.rewritten else None,
        turn=turn,
        reasoning=plan.reasoning,
        developer=plan.developer,
        quirks=plan.quirks,
        ceiling=plan.ceiling,
        rollover_asked=plan.pending == "asked",
        rollout_warned=plan.rollout_warned,
    )
    return step, keys, plan.settled.after(turn) if turn else plan.settled
