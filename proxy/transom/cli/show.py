from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from transom.cli.options import ConfigFile, Store, settings_from
from transom.cli.terminal import open_console, plain

if TYPE_CHECKING:
    from transom.history.steps import Step
    from transom.store.tables import Conversation, Tables


def show(
    conversation: Annotated[
        str | None, Argument(metavar="[ID]", help="The `x-transom-conversation` header of a reply, or its start.")
    ] = None,
    limit: Annotated[int, Option(metavar="N", min=1, max=10**9, help="How many conversations to list.")] = 20,
    config: ConfigFile = None,
    store: Store = None,
) -> None:
    """Show a conversation's windows, its steps, and all that Transom added.

    Each step has the proof by which it was recognised, the tokens used, the limit and its events. A window without a
    reminder says why. With no ID, the most recent conversations are listed.
    """
    from transom.cli import story
    from transom.cli.stored import with_store

    prefix = plain(conversation or "").strip().lower()

    async def read(tables: "Tables") -> "tuple[list[Conversation], list[Step]]":
        found = await tables.conversations(max(limit, 2) if prefix else limit, prefix)
        return found, await tables.steps(found[0].id) if prefix and len(found) == 1 else []

    found, steps = with_store(settings_from(config, store=store).config.store, read)
    console = open_console()
    if steps:
        story.tell(console, found[0], steps)
    elif not prefix:
        console.print(story.listing(found) if found else "The store holds no conversation yet.")
    else:
        console = open_console(stderr=True)
        if found:
            console.print(f"Several ids begin with {prefix}:", story.listing(found))
        else:
            console.print(f"No conversation's id begins with {prefix}. It may have expired; `transom show` lists them.")
        raise Exit(1)
