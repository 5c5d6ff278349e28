"""`[rollout] limit_tokens` caps what an agent and its sub-agents spend together."""

import sqlite3
from contextlib import closing

import anthropic
import openai
import pytest

from tests.harness import Call, Proxy, Reply, check_prefix, profile
from tests.plain import asking, call, eventually

MODEL = profile(context_window=100_000)
CONFIG = {"rollout": {"limit_tokens": 10_000}, "store": {"timeout": 0.3}}
OVER = (openai.RateLimitError, anthropic.RateLimitError)
NOTICE = "of the total budget"


@pytest.fixture(scope="module")
def limited(server, tmp_path_factory):
    with Proxy(server.url, tmp_path_factory.mktemp("limited"), CONFIG) as proxy:
        yield proxy


def costing(tokens, *made):
    return Reply("" if made else "Fine.", made, usage=(tokens - 10, 10))


def spend(proxy, model, tokens, **headers):
    """The status of a request that costs this much."""
    model.script = costing(tokens)
    named = {f"x-transom-{name.replace('_', '-')}": value for name, value in headers.items()}
    return call(proxy, "chat", asking("chat", MODEL.name), model.key, named).status


def test_the_model_is_told_once_and_then_the_client_is_refused(limited, start, api, stream):
    talk = start(MODEL, api, stream, proxy=limited)
    talk.model.script = costing(1000)
    told = [talk.say(f"Question {n}").request.text.count(NOTICE) for n in range(10)]
    assert told[:7] == [0] * 7 and told[8:] == [1, 1]
    check_prefix(talk.model.requests)
    with pytest.raises(OVER, match=r"spent 10,000 tokens.*limit_tokens") as refusal:
        talk.say("One more")
    assert refusal.value.response.headers["x-should-retry"] == "false" and len(talk.model.requests) == 10


def test_sdks_do_not_retry_the_refusal(limited, server):
    model, headers = server.model(), {"x-transom-rollout": "r"}
    spend(limited, model, 10_000, rollout="r")
    for sdk, url in (openai.OpenAI, f"{limited.url}/v1"), (anthropic.Anthropic, limited.url):
        with sdk(base_url=url, api_key=model.key, default_headers=headers) as client, pytest.raises(OVER) as refusal:
            route = client.chat.completions if sdk is openai.OpenAI else client.messages
            route.create(**asking("messages", MODEL.name))
        assert refusal.value.request.headers["x-stainless-retry-count"] == "0"


def test_hidden_rounds_count_and_stop_at_the_limit(limited, start, api):
    talk = start(MODEL, api, proxy=limited)
    talk.model.script = costing(4000, Call("get_context_remaining"))
    with pytest.raises(OVER, match="spent 12,000"):
        talk.say("Hello")
    assert len(talk.model.requests) == 3


def test_a_reply_without_usage_is_estimated(limited, server):
    model, headers = server.model(script=Reply("Fine.", usage=(0, 0))), {"x-transom-rollout": "r"}
    body = asking("chat", MODEL.name, "word " * 6000)
    assert [call(limited, "chat", body, model.key, headers).status for _ in range(3)] == [200, 200, 429]


def test_a_header_joins_conversations_within_a_tenant(limited, server):
    model = server.model()
    assert [spend(limited, model, 5000, rollout="r", session=session) for session in "abc"] == [200, 200, 429]
    assert spend(limited, model, 100, rollout="other") == spend(limited, model, 100) == 200
    assert spend(limited, server.model(), 100, rollout="r") == 200
    off = {"x-transom-rollout": "r", "x-transom": "off"}
    assert call(limited, "chat", asking("chat", MODEL.name), model.key, off).status == 429


def test_sub_agents_of_any_depth_spend_their_roots_budget_across_a_restart(limited, server):
    model = server.model()
    assert spend(limited, model, 4000, session="root") == 200
    assert spend(limited, model, 3000, session="child", parent_session="root") == 200
    limited.restart()
    assert spend(limited, model, 3000, session="grandchild", parent_session="child") == 200
    assert spend(limited, model, 100, session="root") == 429
    assert spend(limited, model, 100, session="sibling", parent_session="root") == 429


def test_sub_agents_follow_their_parent_into_a_new_rollout(limited, server):
    model = server.model()
    spend(limited, model, 10_000, session="root", rollout="first")
    assert spend(limited, model, 100, session="child", parent_session="root") == 429
    spend(limited, model, 100, session="root", rollout="second")
    assert spend(limited, model, 100, session="child", parent_session="root") == 200


def test_the_limit_holds_while_the_store_fails_and_after(limited, server):
    model = server.model()
    spend(limited, model, 4000, rollout="r")
    with closing(sqlite3.connect(limited.store)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert [spend(limited, model, 3000, rollout="r") for _ in range(3)] == [200, 200, 429]
    eventually(lambda: call(limited, "/readyz").status == 200)
    assert spend(limited, model, 100, rollout="r") == 429


def test_one_run_is_one_rollout(launch, server):
    proxy, model = launch(CONFIG, env={"TRANSOM_ROLLOUT_ID": "run"}), server.model()
    assert [spend(proxy, model, 5000, rollout=name) for name in "abc"] == [200, 200, 429]
