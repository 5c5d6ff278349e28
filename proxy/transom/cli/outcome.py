"""The last line of `transom run`: the session's windows, and what Transom saved or lost."""

from collections.abc import Collection
from typing import NamedTuple

from transom.cli.stored import with_store
from transom.cli.terminal import counted
from transom.config import schema
from transom.cost import total
from transom.overview.costs import Costs, costs_of
from transom.overview.lines import lines_of
from transom.store.queries import Tallies
from transom.store.rows import SessionPart
from transom.store.tables import Tables

_BASELINE = "sending the whole history each time"


class RunSummary(NamedTuple):
    conversation: str
    """It is the main line that the user was in last."""
    windows: int
    """These are the windows of the main lines. Titles and sub-agents do not count."""
    costs: Costs | None
    """These are the costs of all the conversations, from their beginnings."""


def read_outcome(store: schema.Store, conversations: Collection[str]) -> RunSummary | None:
    async def read(tables: Tables) -> RunSummary | None:
        found = await tables.queries.by_id(list(conversations))
        if not found:
            return None
        lines = [line.main for line in await lines_of(tables.queries, found, among_themselves=True)]
        mains = [one for one in lines if one.part != SessionPart.SUB_AGENT and one.depth != 1]
        # If no conversation has gone on, the largest is the user's and the others are such as its title.
        mains = mains or [max(lines, key=lambda one: one.received)]
        tallies: Tallies = {}
        for of_conversation in (await tables.queries.tallies(list(conversations))).values():
            for model, tally in of_conversation.items():
                tallies[model] = total([tallies[model], tally]) if model in tallies else tally
        costs = costs_of(tallies, sum(one.requests for one in found))
        return RunSummary(max(mains, key=lambda one: one.head).id, sum(one.windows for one in mains), costs)

    return with_store(store, read) if conversations else None


def in_words(outcome: RunSummary) -> str:
    windows = f"The session has had {counted(outcome.windows, 'context window')}."
    costs = outcome.costs
    if costs is None or costs.saving is None:
        return f"{windows} Its cost was not recorded."
    dollars = costs.dollars
    if dollars and dollars.everything and dollars.requests == costs.requests:
        verb = "saved" if dollars.saved >= 0 else "lost"
        amount = f"${abs(dollars.saved):,.2f}" if abs(dollars.saved) >= 0.005 else "less than a cent"
        share = f"{abs(dollars.saved) / dollars.everything:.0%} of the input's cost"
        return f"{windows} At list prices, Transom {verb} {amount} ({share}) against {_BASELINE}."
    # Without prices, output cannot be weighed against input.
    output = f", and Transom asked for {counted(costs.written, 'token')} of output" if costs.written else ""
    return f"{windows} Its input cost {_compared(costs.saving)} {_BASELINE}{output}."


def _compared(saving: float) -> str:
    percent = round(100 * saving)
    if percent == 0:
        return "the same as"
    return f"{percent}% less than" if percent > 0 else f"{-percent}% more than"
