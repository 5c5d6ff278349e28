"""A server whose config file a test rewrites, and what must hold with any number of workers."""

import json
import re
import signal
import tomllib
from contextlib import closing
from http.client import HTTPConnection

import tomli_w

from tests.harness import Proxy, Raw, Reply, calls, check_no_traceback, sse
from tests.plain import asking, call, eventually, log_lines
from transom.server.guards import key_digest

HELD = f"sk-held-{'9b2d' * 8}"


def keys(*names):
    return {name: {"sha256": key_digest(f"key-{name}"), "admin": True} for name in names}


class Reloading(Proxy):
    def __init__(self, server, folder, workers):
        config = {"keys": keys("ann"), "upstream": {"api_key_env": "HELD"}, "budget": {"context_window": 9000}}
        super().__init__(server.url, folder, config, ["--workers", workers], {"HELD": HELD})
        self.file, self.workers, self.upstream = folder / "transom.toml", workers, server
        self.config = tomllib.loads(self.file.read_text())

    def start(self):
        super().start()
        eventually(lambda: self.log.count("Listening") == self.workers)
        return self

    def reload(self, text=None, **tables):
        """Returns what the log says of it. With no `text`, the first config is written with these tables changed."""
        self.file.write_text(tomli_w.dumps(self.config | tables) if text is None else text)
        seen = len(self.log)
        self.process.send_signal(signal.SIGHUP)
        eventually(lambda: "not reloaded" in self.log[seen:] or self.log[seen:].count("Reloaded") == self.workers)
        return self.log[seen:]

    def ask(self, name):
        return call(self, "chat", asking("chat", "any"), f"key-{name}")

    def statuses(self, name):
        """Each request has its own connection, so that they reach all workers."""
        return {self.ask(name).status for _ in range(4 * self.workers - 3)}


def check_keys_and_settings_change_under_an_open_stream(proxy):
    model, ann = proxy.upstream.model(key=HELD), {"authorization": "Bearer key-ann"}
    proxy.reload()

    def held_up(request):
        reply = Reply("One two three.", calls("get_context_remaining").calls)
        events = [sse(event) for event in model.events(request, reply)]
        return Raw(pausing(events))

    def pausing(events):
        yield from events[:3]
        while not released:
            yield 0.01
        yield from events[3:]

    released = []
    model.queue(held_up)
    with closing(HTTPConnection("127.0.0.1", proxy.port, timeout=60)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(asking("chat", "any", stream=True)), ann)
        stream = connection.getresponse()
        proxy.reload(keys=keys("bob"), budget={"context_window": 50_000})
        assert (proxy.statuses("ann"), proxy.statuses("bob")) == ({401}, {200})
        assert int(proxy.ask("bob").headers["x-transom-tokens-left"]) > 30_000
        for page in "/metrics", "/ui/api/conversations":
            assert [call(proxy, page, key=key).status for key in ("key-ann", "key-bob")] == [401, 200]
        released.append(True)
        text = stream.read().decode()
        # Its hidden round goes upstream after the reload.
        assert re.fullmatch(r"One two three\.\s*Answer \d+\.", said(text)) and text.endswith("data: [DONE]\n\n")
        connection.request("GET", "/v1/models", headers=ann)
        assert connection.getresponse().status == 401
    check_no_traceback(proxy.log)
    assert not log_lines(proxy, status=500)


def said(stream):
    events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: {")]
    return "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])


def check_a_bad_file_changes_nothing(proxy):
    proxy.upstream.model(key=HELD)
    proxy.reload()
    bob = keys("bob")
    for change, cause in (
        ({"text": "[keys"}, "not valid TOML"),
        ({"text": ""}, "now need a key"),
        ({"keys": {}}, "now need a key"),
        ({"keys": bob, "server": {"forward_keys": True}}, "now need a key"),
        ({"keys": bob, "budget": {"context_windw": 1}}, "Did you mean context_window?"),
        ({"keys": bob, "budget": {"tokenizer": "missing.json"}}, "missing.json"),
        ({"keys": bob | {"eve": {"key_env": "NOT_SET"}}}, "keys.eve.key_env"),
        ({"keys": bob, "upstream": {"api_key_env": "NOT_SET"}}, "upstream.api_key_env"),
    ):
        logged = proxy.reload(**change)
        assert "old ones stay in force" in logged and cause in logged
        assert (proxy.statuses("ann"), proxy.statuses("bob")) == ({200}, {401})
    check_no_traceback(proxy.log)
