"""Running the `transom` command as a person would."""

import os
import subprocess
import sys
import time
from pathlib import Path

import httpx2

from tests.harness import check_no_traceback

ROOT = Path(__file__).parent.parent
TRANSOM = Path(sys.executable).with_name("transom")


def environment(**more):
    """This machine's, without what would steer Transom or a client."""
    steering = ("TRANSOM_", "OPENAI_", "ANTHROPIC_", "FORCE_COLOR")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(steering)}
    return {name: value for name, value in kept.items() if "proxy" not in name.lower()} | more


def transom(*arguments, env=None, status=0, **options):
    command = [TRANSOM, *map(str, arguments)]
    done = subprocess.run(command, env=environment(**env or {}), capture_output=True, text=True, timeout=90, **options)
    assert done.returncode == status, done.stdout + done.stderr
    check_no_traceback(done.stderr)
    return done


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.02)
    return result


def is_up(url):
    try:
        return httpx2.get(f"{url}/healthz", trust_env=False, verify=False).status_code == 200
    except httpx2.TransportError:
        return False
