import re
import secrets
from typing import Annotated

from typer import Argument, Option

from transom.cli.terminal import open_console, plain
from transom.errors import SetupError


def new(
    name: Annotated[
        str,
        Argument(
            metavar="NAME", help="A name for the key. Its conversations are listed under this name, as their tenant."
        ),
    ],
    model: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="A model that it may use. Repeat it for more. Default: all.")
    ] = None,
    admin: Annotated[bool, Option("--admin", help="Let it read /metrics and the dashboard.")] = False,
    metrics: Annotated[bool, Option("--metrics", help="Let it read /metrics, and do nothing else.")] = False,
) -> None:
    """Make a key for a client.

    The key is shown once, on stderr. A table for the config file goes to stdout, and holds only the key's digest. So
    you can add it with `transom key new ci >> transom.toml`.
    """
    import tomli_w

    from transom.server.guards import key_digest

    if not re.fullmatch(r"\w[\w.@-]{0,63}", name):
        raise SetupError("A key's name is up to 64 letters, digits and any of _ . @ -, such as ci or team-a.")
    if metrics and (admin or model):
        raise SetupError("A key with --metrics only reads /metrics. Leave out --admin and --model.")
    key = f"sk-transom-{secrets.token_urlsafe(32)}"
    entry = {"sha256": key_digest(key), "models": model, "admin": admin, "metrics": metrics}
    table = tomli_w.dumps({"keys": {name: {field: value for field, value in entry.items() if value}}})
    print(f"\n{plain(table, lines=True)}", end="", flush=True)
    console = open_console(stderr=True)
    console.print(f"\nThe key for {name}, which is not shown again:\n")
    console.print(f"    {key}\n", style="bold", soft_wrap=True)
    console.print("Put its [keys] table in the config file, and send Transom a SIGHUP, or restart it.")
