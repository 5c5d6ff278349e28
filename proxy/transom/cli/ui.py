import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Option

from transom.cli.options import ConfigFile, Host, Port, Store, settings_from

if TYPE_CHECKING:
    from transom.config.schema import Server
    from transom.store.tables import Tables

_ASKING_SECONDS = 10


def ui(
    host: Host = None,
    port: Port = None,
    config: ConfigFile = None,
    store: Store = None,
    browser: Annotated[bool, Option(help="Open it in a browser, if this is a terminal.")] = True,
    serve: Annotated[bool, Option(help="Serve the dashboard from this command if no server does.")] = True,
) -> None:
    """Open the dashboard in a browser, and print its address.

    If a server is running, give this command the same `--config`, `--store` and `--port`. Unless the server has
    `[keys]`, the address holds a token that signs you in. Only someone who can read the store can get that token.

    If no server at that address uses this store, as after `transom run`, the command serves the dashboard itself until
    you press Ctrl-C. It then listens on 127.0.0.1, on `--port` or any free port, and always needs the token. It changes
    the store only when you forget a conversation or sign out.
    """
    settings = settings_from(config, host=host, port=port, store=store).config

    import asyncio

    from transom.cli.stored import with_store
    from transom.server.token import dashboard_token, store_mark
    from transom.store.database import Access

    page = f"{_address_of(settings.server)}/ui"
    served_mark = asyncio.run(_mark_at(page)) if serve else None
    if settings.keys and (served_mark or not serve):
        # An admin key opens it, so this user need not be able to read the store.
        _show(page, browser)
        return

    async def show(tables: "Tables") -> None:
        if serve and served_mark != store_mark(tables):
            await _serve(tables, port or 0, browser)
        else:
            _show(f"{page}?token={dashboard_token(tables)}", browser)

    with suppress(KeyboardInterrupt):
        with_store(settings.store, show, Access.DELETE if serve else Access.READ)


def _address_of(server: "Server") -> str:
    name = server.host.strip("[]")
    name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(name, name)
    if ":" in name:
        name = f"[{name}]"
    return f"http://{name}:{server.port}"


async def _mark_at(page: str) -> str | None:
    """Which store the server there has. Another program may be listening, so it is not sent the token."""
    import aiohttp

    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_ASKING_SECONDS)) as session,
            session.get(f"{page}/store", allow_redirects=False) as response,
        ):
            answer = await response.json()
    except (aiohttp.ClientError, TimeoutError, ValueError):
        return None
    return answer.get("mark") if isinstance(answer, dict) else None


async def _serve(tables: "Tables", port: int, browser: bool) -> None:
    from threading import Thread

    from transom.cli.terminal import plain
    from transom.server.process import address_of, listen
    from transom.server.token import dashboard_token
    from transom.server.viewer import Viewer

    viewer = Viewer(tables)
    with listen("127.0.0.1", port) as listener:
        said = f"No server was found for {tables.database.name}, so this command serves the dashboard."
        print(f"transom: {plain(said)} Press Ctrl-C to stop it.", file=sys.stderr, flush=True)
        # A text browser returns only when it is closed, and needs the page meanwhile.
        url = f"{address_of(listener)}/ui?token={dashboard_token(tables)}"
        Thread(target=_show, args=(url, browser), daemon=True).start()
        await viewer.serve(listener)


def _show(url: str, browser: bool) -> None:
    print(url, flush=True)
    if browser and os.isatty(1):
        _open(url)


def _open(url: str) -> None:
    """Other accounts can read a browser's command line, so it gets a private page that leads to the address."""
    import webbrowser
    from html import escape

    from platformdirs import user_state_path

    page = user_state_path("transom") / "open-dashboard.html"
    with suppress(OSError):
        page.parent.mkdir(0o700, parents=True, exist_ok=True)
        page.unlink(missing_ok=True)
        page.touch(0o600, exist_ok=False)
        page.write_text(f'<!doctype html><meta http-equiv="refresh" content="0;url={escape(url)}">', "utf-8")
        webbrowser.open(page.as_uri())
