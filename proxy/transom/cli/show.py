import sys
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from transom.cli.options import ConfigFile, ConversationId, Store, Tenant, User, settings_from
from transom.cli.terminal import open_console, plain

if TYPE_CHECKING:
    from transom.store.rows import Conversation
    from transom.store.tables import Tables

_LISTED = 20


def show(
    conversation: ConversationId = None,
    limit: Annotated[
        int | None,
        Option(metavar="N", min=1, max=10**9, help="How many conversations to list. Default: 20, and all with --json."),
    ] = None,
    tenant: Tenant = None,
    user: User = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    config: ConfigFile = None,
    store: Store = None,
) -> None:
    """List the newest conversations, or show what Transom did in one of them.

    With an ID, you see the conversation's windows and all the text that Transom added. For each request, you see how it
    was recognised, the tokens used, the limit and what happened. If a window had no reminder, you see why. Without an
    ID, you get the newest conversations, and then the requests that failed or were passed through.
    """
    from transom.cli.stored import with_store
    from transom.history.clients import lasting_user

    prefix = plain(conversation or "").strip().lower()
    most = limit or (None if as_json else _LISTED)

    async def run(tables: "Tables") -> bool:
        # One more shows that the list is cut, or that a prefix is ambiguous.
        found = await tables.queries.conversations(most and most + 1, prefix, tenant or "", lasting_user(user or ""))
        if not prefix:
            await _list(tables, found[:most], tenant, user, as_json, more=len(found) > (most or len(found)))
        elif len(found) == 1:
            await _tell(tables, found[0], as_json)
        else:
            await refuse_id(tables, prefix, found[:_LISTED])
        return not prefix or len(found) == 1

    if not with_store(settings_from(config, store=store).config.store, run):
        raise Exit(1)


async def _list(
    tables: "Tables", found: "list[Conversation]", tenant: str | None, user: str | None, as_json: bool, more: bool
) -> None:
    from transom.cli import story
    from transom.overview import documents
    from transom.overview.lines import lines_of, tallies_of
    from transom.overview.titles import Titles

    # A session may be shared by several users.
    lines = await lines_of(tables.queries, found, among_themselves=bool(user))
    ids = {one.id for one in found}
    everything = await tables.queries.incidents()
    incidents = [row for row in everything if tenant in (None, "", row.incident.tenant)]
    incidents = [row for row in incidents if not user or row.incident.conversation in ids]
    if as_json:
        rows = await documents.listing(tables, lines, Titles(), most_sides=None)
        return _print_json({"conversations": rows, "more": more, "incidents": documents.incidents(incidents)})
    console = open_console()
    if lines:
        tallies = await tallies_of(tables.queries, lines)
        console.print(story.listing(lines, tallies))
        if more:
            console.print("There are older conversations too. A larger --limit lists them.")
    elif tenant or user:
        console.print("No conversation matches.")
    else:
        console.print("The store holds no conversation yet.")
    return story.tell_incidents(console, incidents)


async def _tell(tables: "Tables", conversation: "Conversation", as_json: bool) -> None:
    from transom.cli import story
    from transom.overview import documents
    from transom.overview.lines import own_line, tallies_of

    if as_json:
        return _print_json(await documents.whole(tables, conversation))
    console = open_console()
    tallies = await tallies_of(tables.queries, [await own_line(tables.queries, conversation)])
    story.tell(console, conversation, tallies[conversation.id], await tables.all_steps(conversation.id))
    return story.tell_incidents(console, await tables.queries.incidents(conversation.id))


async def refuse_id(tables: "Tables", prefix: str, found: "list[Conversation]") -> None:
    from transom.cli import story
    from transom.overview.lines import Line

    console = open_console(stderr=True)
    if found:
        tallies = await tables.queries.tallies([one.id for one in found])
        console.print(f"Several ids begin with {prefix}:", story.listing([Line(one, []) for one in found], tallies))
    else:
        console.print(f"No conversation's id begins with {prefix}. It may have expired; `transom show` lists them.")


def _print_json(document: object) -> None:
    from msgspec import json

    # JSON leaves some terminal controls as they are, and reads these escapes of them back.
    sys.stdout.write(plain(json.format(json.encode(document)).decode(), lines=True) + "\n")
