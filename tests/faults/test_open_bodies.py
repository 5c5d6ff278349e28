"""Many large bodies at once, under a memory cap and the default bound, get an answer or a 503."""

import gzip
import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.faults.test_huge_input import MEMORY_CAP, MIB, PLAIN
from tests.harness import Proxy, check_no_traceback, words
from tests.plain import call

SIZE, AT_ONCE = 22_000_000, 16
TEXT = words(1000)


def history(number):
    texts = (text for turn in range(SIZE // len(TEXT)) for text in (f"Part {turn}?", f"{number} {turn} {TEXT}"))
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def paste(number):
    """One emoji makes Python hold four bytes for each character."""
    text = f"{number} 😀 " + TEXT * (SIZE // len(TEXT))
    return [{"role": role, "content": said} for role, said in (("user", "Hi"), ("assistant", "Hello"), ("user", text))]


FORMS = {
    "plain": lambda body: (body, {}),
    "chunked": lambda body: ((body[at : at + MIB] for at in range(0, len(body), MIB)), {}),
    "gzip": lambda body: (gzip.compress(body, 1), {"content-encoding": "gzip"}),
}


class Capped(Proxy):
    def __init__(self, cap, *arguments):
        super().__init__(*arguments)
        self._command = ["prlimit", f"--{cap}={MEMORY_CAP}", *self._command]


@pytest.mark.parametrize(
    ("messages", "form", "cap"),
    [(paste, "plain", "data"), (history, "plain", "as"), *((history, form, "data") for form in FORMS)],
)
def test_sixteen_bodies_of_22_mb(rude, tmp_path, messages, form, cap):
    def ask(number):
        body = json.dumps({"model": "any", "messages": [*messages(number), {"role": "user", "content": "Go on."}]})
        return FORMS[form](body.encode())

    rude.answer = b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(PLAIN), PLAIN)
    rude.resets, requests = False, list(map(ask, range(AT_ONCE)))
    config = {"server": {"queue_seconds": 5}, "budget": {"context_window": "128k"}}
    with Capped(cap, f"http://127.0.0.1:{rude.server_address[1]}", tmp_path, config) as proxy:
        with ThreadPoolExecutor(AT_ONCE) as threads:
            answers = list(threads.map(lambda one: call(proxy, "chat", one[0], headers=one[1]), requests))
        status = Path(f"/proc/{proxy.process.pid}/status").read_text()
        peak, reserved = (re.search(rf"{field}:\s*(\d+)", status)[1] for field in ("VmHWM", "VmPeak"))
        statuses = Counter(answer.status for answer in answers)
        print(f"{dict(statuses)}, peak {int(peak) // 1024} MiB")
        check_no_traceback(proxy.log)
        errors = {one.error() for one in answers if one.status != 200}
        assert statuses[200] and all("max_open_bytes" in error for error in errors), errors
        assert cap != "as" or int(reserved) * 1024 < MEMORY_CAP * 3 // 4
