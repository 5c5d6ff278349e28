"""A scripted upstream that costs next to nothing: `python -m bench.upstream PORT`.

It answers the last cue in a body, `[cue NAME TURN]`, and reports usage by the body's length. A cue may end in a
direction: `pace N` streams N chunks of text, one every 10 ms, each holding the time at which it left; `hold` leaves
the stream open until `GET /release`; `search` has the history searched first.
"""

import asyncio
import sys
import time

import httptools
import uvloop
from msgspec.json import encode

from bench.replies import events, whole
from bench.traffic import APIS, BYTES_PER_TOKEN, Reply, reply_to

PACE_SECONDS = 0.01
_API_AT = {path.encode(): api for api, path in APIS.items()}
_HANDOFF = Reply("0" * 24, "Facts: the files under src/ were read in turn. Done: most. Next: read on. " * 12, None)
_JSON = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
_STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_END = b"0\r\n\r\n"
_EDGE = 48 * 1024
"""Cues and fields are sought this near the ends of a body, so that a long one is never searched."""


def _chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class Connection(asyncio.Protocol):
    def __init__(self, held):
        self._held, self._parser = held, httptools.HttpRequestParser(self)

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_message_begin(self):
        self._path, self._head, self._tail, self._length = b"", b"", b"", 0

    def on_url(self, url):
        self._path += url

    def on_body(self, data):
        self._length += len(data)
        self._head += data[: _EDGE - len(self._head)]
        self._tail = (self._tail + data[-_EDGE:])[-_EDGE:]

    def on_message_complete(self):
        if api := _API_AT.get(self._path.partition(b"?")[0]):
            return self._answer(api)
        while self._path == b"/release" and self._held:
            self._held.pop()()
        return self._write(_JSON % (b"200 OK" if self._path in (b"/release", b"/healthz") else b"404 No", 2, b"{}"))

    def _write(self, data):
        if not self._transport.is_closing():
            self._transport.write(data)

    def _answer(self, api):
        # A search result quotes cues too, but on one line.
        after = self._tail[self._tail.rindex(b"\\n[cue ") :]
        _, name, turn, *direction = after[: after.index(b"]")].decode().split()
        reply = _HANDOFF if b"<handoff_request>" in after else reply_to(name, int(turn))
        if direction == ["search"] and b"call_search" not in after and b"toolu_search" not in after:
            reply = Reply(f"search{reply.mark}", "", encode({"query": reply.text}).decode(), "context_history")
        answer = whole(api, reply, int(self._length / BYTES_PER_TOKEN))
        if not any(flag in edge for flag in (b'"stream":true', b'"stream": true') for edge in (self._head, self._tail)):
            body = encode(answer)
            return self._write(_JSON % (b"200 OK", len(body), body))
        if direction[:1] == ["pace"]:
            self._task = asyncio.ensure_future(self._pace(api, answer, int(direction[1])))
            return None
        *start, end = events(api, answer, [reply.text[:40], reply.text[40:]])
        if direction == ["hold"]:
            self._held.append(lambda: self._write(_chunk(end) + _END))
            return self._write(_STREAM + _chunk(b"".join(start)))
        return self._write(_STREAM + _chunk(b"".join(start) + end) + _END)

    async def _pace(self, api, answer, count):
        self._write(_STREAM)
        for event in events(api, answer, (f" @{time.monotonic_ns() // 1000}@" for _ in range(count))):
            self._write(_chunk(event))
            await asyncio.sleep(PACE_SECONDS)
        self._write(_END)


async def serve(port):
    held = []
    server = await asyncio.get_running_loop().create_server(lambda: Connection(held), "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
