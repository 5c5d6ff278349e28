from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from transom.cli.options import ConfigFile, ConversationId, Store, settings_from
from transom.cli.terminal import counted, open_console, plain
from transom.errors import SetupError

if TYPE_CHECKING:
    from transom.store.tables import Tables


def forget(
    conversation: ConversationId = None,
    user: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Delete the conversations of this end user, as named in `user`, `safety_identifier` or "
            "`metadata.user_id`.",
        ),
    ] = None,
    tenant: Annotated[
        str | None,
        Option(metavar="NAME", help="Delete the conversations of this tenant."),
    ] = None,
    config: ConfigFile = None,
    store: Store = None,
) -> None:
    """Delete one conversation, or all those of an end user or a tenant.

    A conversation's sub-agents and side requests, such as for a title, are deleted with it. If you give several of ID,
    --user and --tenant, only what fits them all is deleted. Running servers drop their copies within seconds. The exit
    status is 1 if nothing was deleted.
    """
    from transom.cli.show import refuse_id
    from transom.cli.stored import with_store
    from transom.store import forgetting
    from transom.store.database import Access
    from transom.store.scrubber import Scrubber

    try:
        selection = forgetting.Selection(conversation, user, tenant)
    except ValueError:
        raise SetupError(
            "Give either a conversation's id, --user NAME or --tenant NAME, and no empty value. "
            "`transom show` lists the ids and the tenants."
        ) from None

    async def run(tables: "Tables") -> bool:
        try:
            deleted = await forgetting.forget(tables, selection)
        except forgetting.AmbiguousId as error:
            await refuse_id(tables, plain(conversation or ""), await tables.queries.by_id(error.candidates))
            return False
        # An earlier run may have deleted the rows, and then failed at this.
        await Scrubber(tables.database).scrub()
        if deleted:
            open_console().print(f"Deleted {counted(len(deleted), 'conversation')}.")
        else:
            named = {"whose id begins with": conversation, "of the end user": user, "of the tenant": tenant}
            which = " ".join(f"{words} {plain(value)}" for words, value in named.items() if value)
            open_console(stderr=True).print(f"There is no conversation {which}. `transom show` lists them.")
        return bool(deleted)

    if not with_store(settings_from(config, store=store).config.store, run, Access.DELETE):
        raise Exit(1)
