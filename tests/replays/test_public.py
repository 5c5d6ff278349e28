"""Public conversations, replayed whole through a real process that is killed now and then."""

import json
from pathlib import Path

import pytest

from tests.test_replays import PROFILES, replay, run_together

SHARED = Path(__file__).parents[3] / "shared" / "conversations"


@pytest.mark.parametrize("size", PROFILES)
def test_public_conversations(server, proxy, size):
    files = sorted(SHARED.glob("*.json"))
    assert files, f"{SHARED} has no conversations"
    run_together([replay(f.stem, json.loads(f.read_bytes()), PROFILES[size], server, proxy) for f in files], proxy)
