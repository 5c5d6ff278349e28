"""The servers under measurement, each a real process before the one scripted upstream."""

import asyncio
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

import aiohttp
import psutil
import tomli_w

from bench.traffic import APIS, MODELS, Conversation

ROOT = Path(__file__).resolve().parents[1]
PEERS = {
    "LiteLLM": ROOT / ".cache/peers/litellm/bin/litellm",
    "Portkey": ROOT / ".cache/peers/portkey/node_modules/@portkey-ai/gateway/build/start-server.js",
}
WINDOWS = {"Transom 128k": 128_000, "Transom wide": 20_000_000}
"""In the wide window nothing is dropped, so Transom forwards as much as the others do."""
SETTLE_SECONDS = 0.25
"""Longer than Transom puts off a write to its store."""
_QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_TELEMETRY_DISABLED": "true",
}
_HEADERS = {
    "chat": {"content-type": "application/json", "authorization": "Bearer bench"},
    "responses": {"content-type": "application/json", "authorization": "Bearer bench"},
    "messages": {"content-type": "application/json", "x-api-key": "bench", "anthropic-version": "2023-06-01"},
}
_LAST_EVENT = {"chat": b"[DONE]", "responses": b"response.completed", "messages": b"message_stop"}


class Invalid(Exception):
    """What was measured is not what was meant to be."""


def _cpu_clock(pid):
    """Linux's clock_getcpuclockid: the nanoseconds for which all of a process's threads have run."""
    return ~pid << 3 | 2


class Contender:
    health, variables = "/healthz", {}

    def __init__(self, name, stage):
        self.name, self.stage, self.folder = name, stage, Path(mkdtemp(dir=stage.folder))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url, self.process = f"http://127.0.0.1:{self.port}", None

    def command(self):
        raise NotImplementedError

    def headers(self, api):
        return _HEADERS[api]

    async def start(self):
        """Returns the seconds until it answered."""
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.folder), "PYTHONPATH": f"{ROOT}:{ROOT}/proxy"}
        environment |= _QUIET | self.variables
        command, began = [str(word) for word in self.command()], time.perf_counter()
        with (self.folder / "log").open("ab") as log:
            self.process = psutil.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)
        while self.process.poll() is None and time.perf_counter() < began + 180:
            with suppress(aiohttp.ClientConnectionError):
                async with self.stage.http.get(self.url + self.health) as response:
                    if response.ok:
                        return time.perf_counter() - began
            await asyncio.sleep(0.01)
        raise self.invalid("did not start")

    def stop(self):
        if self.process and self.process.poll() is None:
            for process in self._family():
                process.kill()
            self.process.wait()

    def _family(self):
        return [*self.process.children(recursive=True), self.process]

    def cpu(self):
        """Seconds, in user and kernel mode, of all its threads and children."""
        ended = self.process.cpu_times()
        living = sum(time.clock_gettime(_cpu_clock(process.pid)) for process in self._family())
        return living + ended.children_user + ended.children_system

    def memory(self, field="VmRSS"):
        """Resident MiB; the highest so far with "VmHWM"."""
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in self._family())
        return sum(int(re.search(rf"{field}:\s*(\d+)", status)[1]) for status in statuses) / 1024

    def invalid(self, what):
        return Invalid(f"{self.name} {what}. Its log ends:\n{(self.folder / 'log').read_text()[-1500:]}")

    async def ask(self, request, hear=None):
        """Returns the seconds until the reply's last byte. `hear` gets each piece of it on arrival."""
        url, pieces, began = self.url + APIS[request.api], [], time.perf_counter()
        headers = self.headers(request.api) | ({"x-transom": request.command} if request.command else {})
        async with self.stage.http.post(url, data=request.body, headers=headers) as response:
            async for piece in response.content.iter_any():
                pieces.append(piece)
                if hear:
                    hear(piece)
        seconds, reply = time.perf_counter() - began, b"".join(pieces)
        if not response.ok or request.mark not in reply or (request.stream and _LAST_EVENT[request.api] not in reply):
            raise self.invalid(f"did not relay the reply on {request.api}: {response.status} {reply[-600:]}")
        self.check(request, response.headers)
        self.events = response.headers.get("x-transom-events", "")
        return seconds

    def check(self, request, headers):
        pass


class Upstream(Contender):
    def command(self):
        return [sys.executable, "-m", "bench.upstream", self.port]


class Passthrough(Contender):
    """Left alone, glibc returns a large body's pages each time, and faulting them in again is most of the cost."""

    variables = {"MALLOC_TRIM_THRESHOLD_": str(256 << 20), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}

    def command(self):
        return [sys.executable, "-m", "bench.passthrough", self.port, self.stage.upstream.url]


class Managed(Contender):
    """Transom behind any of its doors. The last word of its name is its window."""

    def __init__(self, name, stage):
        super().__init__(name, stage)
        self.window, self._conversations = WINDOWS[f"Transom {name.split()[-1]}"], {}

    def check(self, request, headers):
        super().check(request, headers)
        found = headers.get("x-transom-conversation")
        if not found or "untouched" in headers.get("x-transom-events", ""):
            raise self.invalid("did not manage a request")
        if self._conversations.setdefault(request.conversation, found) != found:
            raise self.invalid(f"did not recognise {request.conversation}")
        if self.window == WINDOWS["Transom wide"] and headers["x-transom-window"] != "1":
            raise self.invalid("rolled over")


class Transom(Managed):
    def __init__(self, name, stage):
        super().__init__(name, stage)
        self.store, self.config = self.folder / "transom.db", {}

    def command(self):
        (self.folder / "transom.toml").write_text(tomli_w.dumps(self.config))
        flags = ["--upstream", self.stage.upstream.url, "--port", self.port, "--context-window", self.window]
        return [sys.executable, "-m", "transom", "serve", *flags, "--store", self.store, "--config", "transom.toml"]

    def logged(self):
        """The log's line for each request."""
        lines = map(json.loads, (self.folder / "log").read_bytes().splitlines())
        return [line for line in lines if "received" in line]


class Middleware(Managed, Passthrough):
    def command(self):
        return [*super().command(), self.window]


class Sdk(Contender):
    """Only the SDK's calls count, and all that other threads do."""

    _outside = 0.0

    def command(self):
        return [sys.executable, "-m", "bench.caller", self.port, self.stage.upstream.url, self.name.split()[0]]

    async def ask(self, request, hear=None):
        try:
            return await super().ask(request, hear)
        except aiohttp.ServerDisconnectedError:
            raise self.invalid("raised an exception") from None

    def check(self, request, headers):
        self._outside = float(headers["x-outside-seconds"])

    def cpu(self):
        return super().cpu() - self._outside


class Wrapped(Managed, Sdk):
    def command(self):
        return [*super().command(), self.window]


class LiteLLM(Contender):
    health = "/health/liveliness"

    def __init__(self, name, stage):
        super().__init__(name, stage)
        self._key = f"sk-{secrets.token_hex(32)}"

    def headers(self, api):
        return _HEADERS[api] | {"authorization": f"Bearer {self._key}"}

    def command(self):
        url = self.stage.upstream.url
        bases = {f"openai/{MODELS['chat']}": f"{url}/v1", f"anthropic/{MODELS['messages']}": url}
        models = [
            {
                "model_name": model.split("/")[1],
                "litellm_params": {"model": model, "api_base": base, "api_key": "bench"},
            }
            for model, base in bases.items()
        ]
        config = {"model_list": models, "general_settings": {"master_key": self._key}}
        (self.folder / "litellm.yaml").write_text(json.dumps(config))
        flags = ["--config", "litellm.yaml", "--host", "127.0.0.1", "--port", self.port, "--num_workers", 1]
        return [PEERS[self.name], *flags]


class Portkey(Contender):
    health = "/"

    def command(self):
        return ["node", PEERS[self.name], f"--port={self.port}", "--headless"]

    def headers(self, api):
        provider, host = "anthropic" if api == "messages" else "openai", f"{self.stage.upstream.url}/v1"
        return _HEADERS["chat"] | _HEADERS[api] | {"x-portkey-provider": provider, "x-portkey-custom-host": host}


def in_windows(door):
    return [name.replace("Transom", door) for name in WINDOWS]


_KINDS = {"passthrough": Passthrough, "LiteLLM": LiteLLM, "Portkey": Portkey}
_KINDS |= dict.fromkeys(WINDOWS, Transom) | dict.fromkeys(("sync SDK", "async SDK"), Sdk)
_KINDS |= dict.fromkeys(in_windows("middleware"), Middleware)
_KINDS |= dict.fromkeys(in_windows("sync wrap") + in_windows("async wrap"), Wrapped)


async def _settled(contenders):
    """Waits for Transom's work in the background, so that it counts toward the request that caused it."""
    ours = [one for one in contenders if isinstance(one, Managed)]
    while True:
        before = [one.cpu() for one in ours]
        await asyncio.sleep(SETTLE_SECONDS)
        if all(one.cpu() - start < SETTLE_SECONDS / 10 for one, start in zip(ours, before, strict=True)):
            return


class Stage:
    """Owns the upstream, the client's connections and every process. `peers` names those that take part."""

    def __init__(self, folder, http, peers, profiles):
        self.folder, self.http, self.peers, self._profiles = folder, http, peers, profiles
        self.exits, self._standing = ExitStack(), {}
        self.upstream = Upstream("direct", self)
        self.exits.callback(self.upstream.stop)

    def new(self, name):
        """A contender of one's own, not yet started."""
        contender = _KINDS[name](name, self)
        self.exits.callback(contender.stop)
        return contender

    async def fresh(self, name, **config):
        """A contender of one's own that has answered one small request. `config` is Transom's file."""
        contender = self.new(name)
        contender.config = config
        await contender.start()
        await contender.ask(Conversation("first", "chat", 300, small=True).next())
        return contender

    async def standing(self, *names):
        """Running contenders that the parts share. Peers that take no part are left out."""
        names = [name for name in names if name in self.peers or name not in PEERS]
        new = {name: self.new(name) for name in names if name not in self._standing}
        await asyncio.gather(*(contender.start() for contender in new.values()))
        self._standing |= new
        return [self._standing[name] for name in names]

    @asynccontextmanager
    async def measuring(self, label, contenders):
        """Yields a dict, which afterwards holds each contender's CPU seconds, with the work that it put off."""
        await _settled(contenders)
        with ExitStack() as spies:
            for contender in contenders:
                if self._profiles and isinstance(contender, Transom):
                    await self._spy(spies, contender, label)
            before, spent = {contender: contender.cpu() for contender in contenders}, {}
            yield spent
            await _settled(contenders)
            spent |= {contender.name: contender.cpu() - start for contender, start in before.items()}

    async def _spy(self, spies, contender, label):
        self._profiles.mkdir(parents=True, exist_ok=True)
        path = self._profiles / re.sub(r"\W+", "-", f"{label} {contender.name}")
        program = shutil.which("py-spy", path=f"{ROOT}/.cache/py-spy/bin:{os.environ['PATH']}")
        if not program:
            raise Invalid("--profile needs py-spy: run `make bench-profiler`.")
        flags = ["--pid", str(contender.process.pid), "--rate", "500", "--nonblocking", "--gil", "--format", "raw"]
        spy = subprocess.Popen([program, "record", *flags, "--output", f"{path}.txt"], stdout=subprocess.DEVNULL)
        spies.callback(spy.wait)
        spies.callback(spy.send_signal, signal.SIGINT)
        await asyncio.sleep(0.5)
