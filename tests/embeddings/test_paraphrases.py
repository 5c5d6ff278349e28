"""Questions that share no telling word with their answers, through a real server and a real embedding model."""

import json
import tomllib
from pathlib import Path

import pytest

from bench.recall import CONVERSATIONS
from tests.embeddings import minilm
from tests.harness import Profile, profile, serving

PAIRS = tomllib.loads(Path(__file__).with_name("paraphrases.toml").read_text(encoding="utf-8"))["pairs"]
# With no trail and no handoff, only recall can bring a fact back.
BARE = {"context_window": 8192, "user_trail_max_tokens": 0}
BY_WORDS = profile(**BARE)
EXCHANGES_PER_FACT = 5


def other_talk():
    """A real chat about travel, fitness and study, among which the facts have to be found."""
    messages = json.loads((CONVERSATIONS / "realmem-lin.json").read_bytes())["messages"]
    said = [message for message in messages if message["role"] in ("user", "assistant")]
    return iter([{"role": message["role"], "content": message["content"]} for message in said])


def facts_in_view(talk):
    talk.model.handoff, messages = "", other_talk()
    # The first message stays in every window.
    talk.say("Hello.")
    for fact, _ in PAIRS:
        talk.say(fact)
        talk.history += [next(messages) for _ in range(2 * EXCHANGES_PER_FACT)]
    talk.headers = {"x-transom": "rollover"}
    shown = talk.say("Thanks.").request.text
    talk.headers = {}
    assert [fact for fact, _ in PAIRS if fact in shown] == []
    found = 0
    for fact, question in PAIRS:
        # On a slow machine, the first questions come before the background has embedded the history.
        tries = (talk.fork().say(question) for _ in range(60))
        turn = next(turn for turn in tries if "embedding-failed" not in turn.events)
        found += fact in turn.request.text
    return found


@pytest.mark.skipif(not CONVERSATIONS.is_dir(), reason="needs the shared conversations")
def test_a_paraphrased_question_finds_its_fact(start, launch):
    by_meaning = Profile("by-meaning", BARE)
    with serving(minilm.app()) as url:
        models = {by_meaning.name: {**BARE, "embedding_model": "all-minilm"}, "all-minilm": {"upstream": "minilm"}}
        proxy = launch({"models": models, "upstreams": {"minilm": {"url": f"{url}/v1"}}})
        found = facts_in_view(start(by_meaning, proxy=proxy))
    print(
        f"Of {len(PAIRS)} facts, {found} are in view by meaning, and {facts_in_view(start(BY_WORDS))} by words alone."
    )
    assert found >= 16
