"""The JSON that the dashboard and `transom show --json` share. Times are seconds since 1970, unless they say."""

import asyncio
from collections.abc import Mapping, Sequence

from msgspec.structs import asdict

from transom.history.outline import StoredOutline
from transom.overview.costs import costs_of
from transom.overview.lines import Line, lines_of, tallies_of
from transom.overview.story import Story
from transom.overview.titles import Title, Titles
from transom.store.queries import Tallies
from transom.store.records import read_pieces
from transom.store.rows import Conversation, Incidents, SessionPart
from transom.store.tables import Tables
from transom.wire.codec import Json

MOST_SIDES = 20
_FIRST_FORMAT_WITH_OUTLINES = 3
_SHOWN = ("id", "tenant", "model", "api", "started", "seen", "requests", "windows", "used", "token_limit")
_COUNTS = ("received", "forwarded", "cached")


async def totals(tables: Tables) -> Json:
    conversations, requests, tallies = await tables.queries.totals()
    costs = await asyncio.to_thread(costs_of, tallies, requests)
    return {"conversations": conversations, "requests": requests, "costs": costs}


async def listing(
    tables: Tables, lines: Sequence[Line], source: Titles, most_sides: int | None = MOST_SIDES
) -> list[Json]:
    titles = await source.of(tables, [one for line in lines for one in (line.main, *line.sides[:most_sides])])
    tallies = await tallies_of(tables.queries, lines)

    def rows() -> list[Json]:
        return [
            _row(line, titles, tallies)
            | {"side_conversations": len(line.sides)}
            | {"sides": [_row(Line(one, []), titles, tallies) for one in line.sides[:most_sides]]}
            for line in lines
        ]

    return await asyncio.to_thread(rows)


async def heading(
    tables: Tables, conversation: Conversation, source: Titles, most_sides: int | None = MOST_SIDES
) -> Json:
    """All of a conversation that needs none of its steps."""
    [line] = await lines_of(tables.queries, [conversation])
    is_main = line.main.id == conversation.id
    [row] = await listing(tables, [Line(conversation, line.sides if is_main else [])], source, most_sides)
    return {
        "conversation": row,
        "side_of": None if is_main else line.main.id,
        "incidents": incidents(await tables.queries.incidents(conversation.id)),
    }


async def story_of(tables: Tables, conversation: Conversation) -> Story:
    return await asyncio.to_thread(Story, conversation.head, await tables.all_steps(conversation.id))


def course(story: Story) -> Json:
    return {
        "requests": story.requests(),
        "side_requests": story.sides(),
        "windows": story.windows(),
        "notes": list(story.notes().items()),
    }


async def whole(tables: Tables, conversation: Conversation) -> Json:
    story = await story_of(tables, conversation)
    outlines = await outlines_of(tables, conversation)
    windows = [asdict(one) | {"contents": story.contents(one.number, outlines, {})} for one in story.windows()]
    return await heading(tables, conversation, Titles(), most_sides=None) | course(story) | {"windows": windows}


async def outlines_of(tables: Tables, conversation: Conversation) -> dict[int, StoredOutline]:
    """Those of all its steps, by the step's id."""
    if await tables.database.version() < _FIRST_FORMAT_WITH_OUTLINES:
        return {}
    sql = "SELECT id, outline_base, outline FROM steps WHERE conversation = $1 AND outline IS NOT NULL"
    rows = await tables.database.browse(sql, conversation.id)
    return {step: StoredOutline(base, pieces) for step, base, data in rows if (pieces := read_pieces(data))}


def incidents(rows: Sequence[Incidents]) -> list[Json]:
    return [{**row.incident._asdict(), "seen": row.seen, "times": row.times} for row in rows]


def _row(line: Line, titles: Mapping[str, Title], tallies: Mapping[str, Tallies]) -> Json:
    one = line.main
    return {
        **{name: getattr(one, name) for name in (*_SHOWN, *_COUNTS)},
        "title": titles[one.id].text or None,
        "archived": titles[one.id].is_archived,
        "sub_agent": one.part == SessionPart.SUB_AGENT,
        "costs": costs_of(tallies[one.id], sum(member.requests for member in line.members)),
    }
