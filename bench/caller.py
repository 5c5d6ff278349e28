"""A program that calls an official SDK: `python -m bench.caller PORT UPSTREAM sync|async [WINDOW]`.

With a window, its clients are wrapped. It takes each call's arguments as a request, so that it can be driven like a
proxy. Its reply has Transom's headers, and in `x-outside-seconds` the CPU that its thread has spent outside the calls.
"""

import asyncio
import json
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from inspect import isawaitable

import anthropic
import openai

import transom
from bench.traffic import APIS

_CLIENTS = {"sync": (openai.OpenAI, anthropic.Anthropic), "async": (openai.AsyncOpenAI, anthropic.AsyncAnthropic)}


def methods(upstream, mode, window):
    gpt, claude = (
        kind(base_url=upstream + prefix, api_key="bench", max_retries=0)
        for kind, prefix in zip(_CLIENTS[mode], ("/v1", ""), strict=True)
    )
    if window:
        gpt, claude = (transom.wrap(client, store="transom.db", context_window=int(window)) for client in (gpt, claude))
    resources = {"chat": gpt.chat.completions, "responses": gpt.responses, "messages": claude.messages}
    return {APIS[api]: resource.with_raw_response.create for api, resource in resources.items()}


def arguments_in(body):
    """As `extra_body` the history skips the SDK's walk over typed arguments, whose noise would hide Transom's cost."""
    arguments = json.loads(body)
    name = "input" if "input" in arguments else "messages"
    return arguments | {name: [], "extra_body": {name: arguments[name]}}


def call(create, arguments):
    response = create(**arguments)
    reply = response.parse()
    return response.headers, list(reply) if arguments["stream"] else [reply]


async def call_async(create, arguments):
    response = await create(**arguments)
    reply = await parsed if isawaitable(parsed := response.parse()) else parsed
    return response.headers, [event async for event in reply] if arguments["stream"] else [reply]


def main(port, upstream, mode, window=None):
    creates, loop, calling = methods(upstream, mode, window), asyncio.new_event_loop(), 0.0

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer({}, b"")

        def do_POST(self):
            nonlocal calling
            work = creates[self.path], arguments_in(self.rfile.read(int(self.headers["content-length"])))
            work[1]["extra_headers"] = {"x-transom": command} if (command := self.headers["x-transom"]) else {}
            began = time.thread_time()
            headers, events = call(*work) if mode == "sync" else loop.run_until_complete(call_async(*work))
            calling += time.thread_time() - began
            del work
            # The SDK keeps a chat stream's last event to itself.
            self.answer(headers, "".join(event.to_json(indent=None) for event in events).encode() + b"[DONE]")

        def answer(self, headers, body):
            self.send_response_only(200)
            for name in headers:
                if name.startswith("x-transom-"):
                    self.send_header(name, headers[name])
            self.send_header("content-length", str(len(body)))
            self.send_header("x-outside-seconds", str(time.thread_time() - calling))
            self.end_headers()
            self.wfile.write(body)

    HTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
