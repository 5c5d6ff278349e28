"""Transom installed outside the checkout, as its users and its image install it. Needs a package index."""

import json
import os
import pwd
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest

from tests.cli import ROOT, environment, is_up, wait_for
from tests.harness import APIS, Conversation, check_promises, free_port
from tests.harness.moves import chat_until

UV = Path(sys.executable).with_name("uv")


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@contextmanager
def serving(command, port, **options):
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, **options) as process:
        try:
            wait_for(lambda: process.poll() is not None or is_up(url))
            yield url
        finally:
            process.terminate()
    assert process.returncode == 0


def check_rollovers(url, server):
    """Nothing but the upstream's list tells Transom the window."""
    server.listed["installed"] = 4000
    for api in APIS:
        talk = Conversation(url, server.model(4000), "installed", api, stream=True)
        assert "rollover" in chat_until(talk, 2).events
        check_promises(talk)


def wheel(folder):
    call(UV, "build", "--quiet", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(_):
    """This installs the last commit, not the working tree."""
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_transom_serves_a_rollover(source, server, tmp_path):
    call(UV, "venv", "--quiet", "--python", sys.executable, tmp_path / "venv", cwd=tmp_path)
    call(UV, "pip", "install", "--quiet", "--python", tmp_path / "venv", source(tmp_path / "dist"), cwd=tmp_path)
    transom, port = tmp_path / "venv/bin/transom", free_port()
    options = {"cwd": tmp_path, "env": {"HOME": str(tmp_path)}}

    with serving([transom, "serve", "--upstream", server.url, "--port", str(port)], port, **options) as url:
        check_rollovers(url, server)
        signed = call(transom, "ui", "--port", str(port), **options).strip()
        assert httpx2.get(signed, trust_env=False, follow_redirects=True).status_code == 200
    assert call(transom, "show", **options).count("installed") == len(APIS)
    assert "4,000 tokens" in call(transom, "doctor", "--upstream", server.url, "--model", "installed", **options)


def test_the_dockerfiles_steps_install_and_start_it_without_root(server):
    """No engine is needed: its paths move into a folder. The base image, its user and its mounts are not tested."""
    with tempfile.TemporaryDirectory() as name:
        root, port = Path(name), free_port()
        text = re.sub(r"(?<=[ =])/(opt|src|data)\b", rf"{root}/\1", (ROOT / "Dockerfile").read_text())
        steps = re.findall(r"^([A-Z]+) (.*)", text.replace("\\\n", " "), re.M)
        last, source, user = dict(steps), root / "src", {}
        assert last["USER"] not in ("0", "root")
        source.mkdir()
        if os.getuid() == 0:
            nobody = pwd.getpwnam("nobody")
            user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        env = environment(HOME=name, PATH=f"{Path(sys.executable).resolve().parent}:{os.defpath}")
        let_in = (ROOT / ".dockerignore").read_text().split()

        for word, rest in steps:
            if word == "COPY" and not rest.startswith("--from"):
                for path in rest.split()[:-1]:
                    assert f"!{path}" in let_in
                    (shutil.copytree if (ROOT / path).is_dir() else shutil.copy)(ROOT / path, source / path)
            elif word == "RUN" and not rest.startswith("useradd"):
                for path in (root, source) if user else ():
                    os.chown(path, user["user"], user["group"])
                call("sh", "-c", rest, cwd=source, env=env, **user)
            elif word == "ENV":
                env |= dict(pair.split("=", 1) for pair in shlex.split(rest.replace("$PATH", env["PATH"])))
        shutil.rmtree(source)

        # A test does not listen beyond loopback.
        env |= {"TRANSOM_HOST": "127.0.0.1", "TRANSOM_PORT": str(port), "TRANSOM_UPSTREAM": server.url}
        options = {"cwd": root, "env": env, **user}
        health_check = json.loads(last["HEALTHCHECK"].partition("CMD")[2])
        assert subprocess.run(health_check, capture_output=True, **options).returncode == 1
        with serving(json.loads(last["ENTRYPOINT"]) + json.loads(last["CMD"]), port, **options) as url:
            call(*health_check, **options)
            check_rollovers(url, server)
        [store] = Path(last["VOLUME"]).rglob("transom.db")
        assert store.stat().st_uid != 0
