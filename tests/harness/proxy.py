"""A real `transom serve` process."""

import atexit
import json
import os
import random
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx2
import tomli_w

from .background import WATCHED
from .rules import digest

PROFILES = {}


@dataclass(frozen=True)
class Profile:
    name: str
    settings: dict


def profile(name=None, /, **settings):
    """A model name that has these [budget] settings in every proxy. Call it at module level."""
    name = name or f"model-{digest(settings)[:8]}"
    assert PROFILES.setdefault(name, settings) == settings, f"{name} already has other settings"
    return Profile(name, settings)


def free_port():
    """A port that nothing else gets while this process lives, even when nothing listens on it.

    It is below the range from which systems hand out ports. The UDP socket is the claim that other test processes see.
    """
    for port in random.SystemRandom().sample(range(15_000, 32_000), 200):
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
        else:
            atexit.register(claim.close)
            return port
    raise RuntimeError("no port is free")


class Proxy:
    """`config` is the TOML file as a dict, to which the profiles are added. `url` has no /v1."""

    def __init__(self, upstream_url, folder, config=None, args=(), env=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.store, self._log, file = folder / "store.db", folder / "proxy.log", folder / "transom.toml"
        config = config or {}
        models = {name: settings for name, settings in PROFILES.items() if settings} | config.get("models", {})
        file.write_text(tomli_w.dumps({**config, "models": models}))
        flags = ["--upstream", upstream_url, "--port", self.port, "--store", self.store, "--config", file, *args]
        self._command = [Path(sys.executable).with_name("transom"), "serve", *map(str, flags)]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("TRANSOM_") and "proxy" not in k.lower()}
        self._env = inherited | (env or {})

    @property
    def log(self):
        return self._log.read_text()

    def mark(self):
        return self._log.stat().st_size

    def reports(self, mark):
        # The mark may have fallen inside a line that another request was writing.
        whole = (line for line in self._lines(mark) if line.startswith('{"time"'))
        lines = [json.loads(line) for line in whole if '"message":"request"' in line]
        return [(line.get("conversation"), "prepares_handoff" in line) for line in lines if line["status"] == 200]

    def has_prepared(self, mark, conversation):
        return any(f"handoff was prepared for {conversation}." in line for line in self._lines(mark))

    def _lines(self, mark):
        with self._log.open("rb") as log:
            log.seek(mark)
            return log.read().decode(errors="replace").split("\n")[:-1]

    def start(self):
        WATCHED[self.url] = self
        with self._log.open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, env=self._env)
        deadline = time.monotonic() + 60
        with httpx2.Client(verify=False, trust_env=False) as http:
            while self.process.poll() is None and time.monotonic() < deadline:
                try:
                    http.get(f"{self.url}/healthz").raise_for_status()
                    return self
                except httpx2.TransportError:
                    time.sleep(0.03)
        self.kill()
        raise RuntimeError(f"transom serve did not start:\n{self.log[-3000:]}")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self, env=None):
        """kill -9, then the same port and store. `env` changes variables from now on."""
        self.kill()
        self._env |= env or {}
        self.start()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        WATCHED.pop(self.url, None)
        self.kill()
