from typing import Annotated

from typer import Argument, Exit, Option

from transom.cli.options import ConfigFile, Store, settings_from
from transom.cli.terminal import counted, open_console, plain
from transom.errors import SetupError


def forget(
    conversation: Annotated[str | None, Argument(metavar="[ID]", help="A conversation's whole id.")] = None,
    tenant: Annotated[
        str | None, Option(metavar="NAME", help="Delete all of this tenant's, as `transom show` names it.")
    ] = None,
    config: ConfigFile = None,
    store: Store = None,
) -> None:
    """Delete one conversation, or all of a tenant's, from the store.

    Running servers drop them from memory within seconds. The status is 1 if there was none.
    """
    from transom.cli.stored import with_store
    from transom.store.database import Access

    if (conversation is None) == (tenant is None):
        raise SetupError("Give either a conversation's id or --tenant NAME. `transom show` lists both.")
    name = plain(tenant or conversation or "")
    deleted = with_store(
        settings_from(config, store=store).config.store,
        lambda tables: tables.forget_tenant(name) if tenant else tables.forget_conversation(name),
        Access.DELETE,
    )
    if not deleted:
        whose = "of the tenant" if tenant else "with the whole id"
        open_console(stderr=True).print(f"There is no conversation {whose} {name}. `transom show` lists them.")
        raise Exit(1)
    open_console().print(f"Deleted {counted(deleted, 'conversation')}.")
