"""Transom gives any client of a model API an endless conversation."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transom.asgi.middleware import TransomMiddleware
    from transom.config.library import Config
    from transom.engine.conversations import Contents, Conversation, Handoff
    from transom.engine.report import Report
    from transom.engine.transom import Transom
    from transom.errors import SetupError
    from transom.sdk.clients import wrap
    from transom.store.database import StoreFailure
    from transom.store.forgetting import AmbiguousId

__all__ = [
    "AmbiguousId",
    "Config",
    "Contents",
    "Conversation",
    "Handoff",
    "Report",
    "SetupError",
    "StoreFailure",
    "Transom",
    "TransomMiddleware",
    "wrap",
]

# Each name is imported when it is first used, so that the `transom` command starts quickly.
_HOMES = {
    "AmbiguousId": "store.forgetting",
    "Config": "config.library",
    "Contents": "engine.conversations",
    "Conversation": "engine.conversations",
    "Handoff": "engine.conversations",
    "Report": "engine.report",
    "SetupError": "errors",
    "StoreFailure": "store.database",
    "Transom": "engine.transom",
    "TransomMiddleware": "asgi.middleware",
    "wrap": "sdk.clients",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"transom has no {name}. It exports {', '.join(__all__)}.")
        return getattr(import_module(f"transom.{_HOMES[name]}"), name)
