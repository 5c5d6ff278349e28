"""Black-box test rig: real SDK client -> real `transom serve` process -> scripted upstream.

    SMALL = profile(context_window=4000)     # at module level: a [models] table of the shared proxy

    def test_example(start, api, stream):    # `api` and `stream` parametrise; see conftest.py
        talk = start(SMALL, api, stream, tools=["read"])      # a tenant and a scripted model of its own
        talk.model.queue(calls("get_context_remaining"), Reply("Hello."))
        turn = talk.say("Hi")                # turn.text, .calls, .events, .window, .left, .requests
        assert "tokens left" in turn.requests[1].last.text
        check_promises(talk)                 # fits, invisible, append-only, task kept

A turn waits for the handoff that Transom prepares after it. Those asks are in `turn.prepared`, never in
`turn.requests`; `talk.asks` has all asks. To go on while one is held up, set `talk.waits = False`.

A test that takes the `door` fixture runs three times: `start` then leads to the server, the middleware or `wrap`.
For a process of your own (other config, kill -9) use the `launch` fixture: `start(..., proxy=launch(config))`.
For other clients, `server.model(...)` gives a scripted model, reached with `model.key` as the API key.
"""

from .background import Watch
from .checks import check_fits, check_invisible, check_prefix, check_promises, check_task
from .client import Conversation, Turn
from .doors import DOORS, Gateway, Wrapped, model_app, serving
from .logs import check_no_traceback
from .ollama import ScriptedOllama
from .proxy import Profile, Proxy, free_port, profile
from .reading import APIS, PATHS, Message, Request, count, read
from .rendering import json_line, parse_lines, parse_sse, sse
from .script import Call, Error, Raw, Reply, calls, words
from .upstream import Model, Server

__all__ = [
    "APIS",
    "DOORS",
    "PATHS",
    "Call",
    "Conversation",
    "Error",
    "Gateway",
    "Message",
    "Model",
    "Profile",
    "Proxy",
    "Raw",
    "Reply",
    "Request",
    "ScriptedOllama",
    "Server",
    "Turn",
    "Watch",
    "Wrapped",
    "calls",
    "check_fits",
    "check_invisible",
    "check_no_traceback",
    "check_prefix",
    "check_promises",
    "check_task",
    "count",
    "free_port",
    "json_line",
    "model_app",
    "parse_lines",
    "parse_sse",
    "profile",
    "read",
    "serving",
    "sse",
    "words",
]
