"""Huge and odd requests, within the default body limit, get an answer or a refusal under a memory cap."""

import gzip
import json
import re
import resource
from pathlib import Path

import psutil
import pytest

from tests.harness import Proxy, profile
from tests.plain import call, history_field

MODEL = profile(context_window=8000).name
MIB = 2**20
MEMORY_CAP = 1024 * MIB
CPU_SECONDS = 30
PLAIN = b'{"choices":[{"index":0,"message":{"role":"assistant","content":"A"}}],"output":[],"content":[]}'


def chat(last, before=b"", fields=b""):
    """`last` is the content of the newest message. As it is no first request, it is cut rather than passed."""
    start = b'{"role":"user","content":"Hi"},{"role":"assistant","content":"Hello"},'
    return b'[%b%b{"role":"user","content":%b}]%b' % (start, before, last, fields)


def repeated(piece, size=100 * MIB):
    return piece * (size // len(piece))


HISTORIES = {
    "deep arrays": lambda: chat(b"[" * 10**6 + b"]" * 10**6),
    "deep objects": lambda: chat(repeated(b'{"a":')),
    "a million tiny messages": lambda: chat(b'"Hi"', b'{"role":"user","content":"a"},' * 10**6),
    "all the messages allowed": lambda: chat(
        b'"Hi"',
        b"".join(b'{"role":"user","content":"%d"},{"role":"assistant","content":"a"},' % n for n in range(124_000)),
    ),
    "a million spaces": lambda: chat(b'"a%bb"' % (b" " * 10**6)),
    "a million lone surrogates": lambda: chat(b'"%b"' % (b"\\ud83d" * 10**6)),
    "a million special tokens": lambda: chat(b'"%b"' % (b"<|endoftext|>" * 10**6)),
    "one word of 100 MiB": lambda: chat(b'"%b"' % repeated(b"a")),
    "a system prompt of 20 MiB": lambda: (
        b'[{"role":"system","content":"%b"},' % repeated(b"a b ", 20 * MIB) + chat(b'"Hi"')[1:]
    ),
    "100 MiB of padding": lambda: chat(b'"Hi"', repeated(b" ")),
    "a number of a million digits": lambda: chat(b"1" * 10**6),
    "50 million numbers as messages": lambda: b"[%b0]" % repeated(b"0,"),
    "30 million empty parts": lambda: chat(b"[%b{}]" % repeated(b"{},")),
    "30 million empty tools": lambda: chat(b'"Hi"', fields=b',"tools":[%b{}]' % repeated(b"{},")),
    "2 million empty parts": lambda: chat(b"[%b{}]" % (b"{}," * 2_400_000)),
    "2 million empty tools": lambda: chat(b'"Hi"', fields=b',"tools":[%b{}]' % (b"{}," * 2_400_000)),
    "4 million fields": lambda: chat(b'"Hi"', fields=b"".join(b',"%d":0' % n for n in range(4_900_000))),
    "8 million fields": lambda: chat(b'"Hi"', fields=b"".join(b',"%d":0' % n for n in range(8 * 10**6))),
}


@pytest.fixture
def capped(rude, tmp_path):
    """The hard limit only protects the machine. The test is of the peak that the process reached."""
    rude.answer = b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(PLAIN), PLAIN)
    rude.resets = False
    with Proxy(f"http://127.0.0.1:{rude.server_address[1]}", tmp_path) as proxy:
        resource.prlimit(proxy.process.pid, resource.RLIMIT_DATA, (2 * MEMORY_CAP, 2 * MEMORY_CAP))
        yield proxy


def check_bounded(proxy, api, body, headers=None):
    process = psutil.Process(proxy.process.pid)
    before = sum(process.cpu_times()[:2])
    answer = call(proxy, api, body, headers=headers)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024
    seconds = sum(process.cpu_times()[:2]) - before
    print(f"{api}: {answer.status}, {len(body) // MIB} MiB sent, peak {peak // MIB} MiB, {seconds:.1f} s of CPU")
    assert answer.status == 200 or (answer.status in (400, 413) and answer.error(api)), proxy.log[-1500:]
    assert peak < MEMORY_CAP and seconds < CPU_SECONDS
    assert call(proxy, "/healthz").status == 200
    return answer


@pytest.mark.parametrize("name", HISTORIES)
def test_a_huge_or_odd_history(capped, name):
    history = HISTORIES[name]()
    # The APIs share the reader, so the largest bodies go to one of them.
    for api in ("chat", "responses", "messages") if len(history) < 15 * MIB else ("chat",):
        head = json.dumps({"model": MODEL, "max_tokens": 200, history_field(api): None}).removesuffix("null}")
        check_bounded(capped, api, head.encode() + history + b"}")


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize(
    ("piece", "times", "end"), [("{},", 7 * 10**6, "0]}"), ('{"a":', 10**6, "")], ids=["7 million values", "deep"]
)
def test_huge_or_deep_arguments_of_a_call(capped, api, piece, times, end):
    """They are a string in the body, so its bounds on values and nesting do not see them."""
    function = {"name": "read", "arguments": '{"path":[' + piece * times + end}
    made = {
        "chat": [
            {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": "a", "content": "Fine."},
        ],
        "responses": [
            {"type": "function_call", "call_id": "a", **function},
            {"type": "function_call_output", "call_id": "a", "output": "Fine."},
        ],
    }[api]
    for later in ([], [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Go on."}]):
        body = {"model": MODEL, history_field(api): [{"role": "user", "content": "Hi"}, *made, *later]}
        assert check_bounded(capped, api, json.dumps(body).encode()).status == 200


def test_a_compressed_body_that_expands_to_a_gigabyte(capped, tmp_path):
    with gzip.open(tmp_path / "body", "wb", compresslevel=1) as file:
        for _ in range(1024):
            file.write(b" " * MIB)
    assert check_bounded(capped, "chat", (tmp_path / "body").read_bytes(), {"content-encoding": "gzip"}).status == 413
