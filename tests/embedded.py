"""The server's app in the tests' own process, for configs that do not need a process of their own."""

from contextlib import contextmanager
from types import SimpleNamespace

from tests.harness import serving
from tests.harness.proxy import PROFILES
from transom.config.schema import Config
from transom.config.sources import Settings
from transom.server.app import App


@contextmanager
def embedded(upstream, folder, environment=None, /, **tables):
    """Like a Proxy, it has a `url` and a `port`."""
    tables = {"upstream": {"url": upstream.url}, "store": {"url": f"{folder}/db"}, "models": PROFILES, **tables}
    app = App(Settings(Config.model_validate(tables), None, {}), environment or {})
    with serving(app, timeout_keep_alive=120) as url:
        yield SimpleNamespace(url=url, port=int(url.rpartition(":")[2]), store=folder / "db", app=app)
