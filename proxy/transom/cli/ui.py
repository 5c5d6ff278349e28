import os
from typing import TYPE_CHECKING, Annotated

from typer import Option

from transom.cli.options import ConfigFile, Host, Port, Store, settings_from

if TYPE_CHECKING:
    from transom.store.tables import Tables


def ui(
    host: Host = None,
    port: Port = None,
    config: ConfigFile = None,
    store: Store = None,
    browser: Annotated[bool, Option(help="Open it in a browser, if this is a terminal.")] = True,
) -> None:
    """Print the dashboard's address, and open it.

    Without `[keys]` the address holds a token, which only someone who may read the store can get. Give the same
    `--config`, `--store` and `--port` as to the server.
    """
    settings = settings_from(config, host=host, port=port, store=store).config

    from transom.cli.stored import with_store
    from transom.server.token import dashboard_token

    async def token(tables: "Tables") -> str:
        return dashboard_token(tables)

    name = settings.server.host.strip("[]")
    name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(name, name)
    if ":" in name:
        name = f"[{name}]"
    url = f"http://{name}:{settings.server.port}/ui"
    if not settings.keys:
        url += f"?token={with_store(settings.store, token)}"
    print(url, flush=True)
    if browser and os.isatty(1):
        _open(url)


def _open(url: str) -> None:
    """Other accounts can read a browser's command line, so it gets a private page that leads to the address."""
    import webbrowser
    from contextlib import suppress
    from html import escape

    from platformdirs import user_state_path

    page = user_state_path("transom") / "open-dashboard.html"
    with suppress(OSError):
        page.parent.mkdir(0o700, parents=True, exist_ok=True)
        page.unlink(missing_ok=True)
        page.touch(0o600, exist_ok=False)
        page.write_text(f'<!doctype html><meta http-equiv="refresh" content="0;url={escape(url)}">', "utf-8")
        webbrowser.open(page.as_uri())
