from typing import Annotated

from typer import Option

from transom.cli.options import ConfigFile, ConversationId, Store, Tenant, User


def status(
    conversation: ConversationId = None,
    session: Annotated[str | None, Option(metavar="ID", help="Only conversations with this session header.")] = None,
    tenant: Tenant = None,
    user: User = None,
    config: ConfigFile = None,
    store: Store = None,
) -> None:
    """Print one line for a status bar: the window's number, how full it is, and what Transom has saved.

    The line is about the newest conversation that fits your filters, apart from sub-agents and side requests. Claude
    Code's `statusLine` sends JSON with a `session_id` on stdin, and that counts as `--session`.
    """
    from transom.cli.statusbar import print_status

    print_status(conversation or "", session or "", tenant or "", user or "", str(config or ""), store or "")
