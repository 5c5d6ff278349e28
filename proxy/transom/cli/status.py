from typing import Annotated

from typer import Option

from transom.cli.options import ConfigFile, ConversationId, Store, Tenant, User


def status(
    conversation: ConversationId = None,
    session: Annotated[str | None, Option(metavar="ID", help="Only this value of the session header.")] = None,
    tenant: Tenant = None,
    user: User = None,
    config: ConfigFile = None,
    store: Store = None,
) -> None:
    """Print one line for a status bar: the window, how full it is, and the cost against sending everything.

    It is about the newest main line that the filters leave. JSON on stdin with a `session_id`, as Claude Code's
    `statusLine` sends, stands for `--session`.
    """
    from transom.cli.statusbar import print_status

    print_status(conversation or "", session or "", tenant or "", user or "", str(config or ""), store or "")
