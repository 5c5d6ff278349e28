"""Main lines: the conversations that people hold, with those that their clients began beside them."""

from collections.abc import Sequence
from typing import NamedTuple

from transom.cost import total
from transom.store.queries import Queries, Tallies
from transom.store.rows import Conversation, SessionPart


class Line(NamedTuple):
    main: Conversation
    sides: list[Conversation]
    """Sub-agents, and single requests in the same session, such as for a title."""

    @property
    def members(self) -> list[Conversation]:
        return [self.main, *self.sides]


async def lines_of(queries: Queries, found: Sequence[Conversation], among_themselves: bool = False) -> list[Line]:
    return fold_sides(found, () if among_themselves else await queries.in_sessions_of(found))


async def own_line(queries: Queries, conversation: Conversation) -> Line:
    """The conversation with its sides. It has none if it is a side itself."""
    [line] = await lines_of(queries, [conversation])
    return Line(conversation, line.sides if line.main.id == conversation.id else [])


async def tallies_of(queries: Queries, lines: Sequence[Line]) -> dict[str, Tallies]:
    """What each conversation has cost, by its id. A main line's cost includes that of its sides."""
    tallies = await queries.tallies([one.id for line in lines for one in line.members])
    for line in lines:
        together = tallies[line.main.id]
        for side in line.sides:
            for model, tally in tallies[side.id].items():
                together[model] = total([together[model], tally]) if model in together else tally
    return tallies


def fold_sides(found: Sequence[Conversation], others: Sequence[Conversation]) -> list[Line]:
    """The line of each that was found, once and in their order. `others` are the rest of their sessions."""
    sessions: dict[tuple[str, str], list[Conversation]] = {}
    for one in {one.id: one for one in (*others, *found) if one.session}.values():
        sessions.setdefault((one.tenant, one.session), []).append(one)
    folded: dict[str, Line] = {}
    for members in sessions.values():
        main = max(members, key=_claim)
        if main.part != SessionPart.SUB_AGENT:
            sides = [one for one in members if one is not main and one.is_side]
            line = Line(main, sorted(sides, key=lambda one: one.head, reverse=True))
            folded |= {one.id: line for one in (main, *sides)}
    lines = (folded.get(one.id) or Line(one, []) for one in found)
    return list({line.main.id: line for line in lines}.values())


def _claim(one: Conversation) -> tuple[int, ...]:
    """Of those that have gone on, the newest. Before any has, the first, unless a later one has tools."""
    has_gone_on = one.depth != 1
    return one.part != SessionPart.SUB_AGENT, has_gone_on, one.part, one.head if has_gone_on else -one.head
