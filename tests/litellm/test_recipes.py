"""The manual's recipes for frameworks, run as they are written, before the scripted upstream."""

import os
import re
import subprocess
import sys

import pytest

from tests.harness import calls
from tests.harness.checks import OWN_TOOLS
from tests.manual import ANSWER, examples_in, section

from .conftest import OFFLINE

NO_TRACING = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
# Each goes on from its recipe's own objects, with a chat that is three times as long as the model's window.
LONG_CHATS = {
    "LangChain": """
async def chat(history):
    for number, question in enumerate(questions):
        history.append(("user", question))
        history.append(await model.ainvoke(history) if number % 2 else model.invoke(history))

asyncio.run(chat([]))
""",
    "pydantic-ai": """
for question in questions:
    second = agent.run_sync(question, message_history=second.all_messages())
""",
    "OpenAI Agents SDK": """
for question in questions:
    second = Runner.run_sync(agent, [*second.to_input_list(), {"role": "user", "content": question}])
""",
    "LiteLLM's SDK": """
for question in questions:
    messages.append({"role": "user", "content": question})
    messages.append(litellm.completion("anthropic/claude-opus-5", messages, client=handler).choices[0].message)
""",
}
# An async HTTP client cannot move to another event loop, with Transom or without. LiteLLM leaves a task to cancel.
ONE_LOOP = "import asyncio, atexit; loop = asyncio.Runner(); asyncio.run = loop.run; atexit.register(loop.close)\n"
QUESTIONS = """
questions = [f"Question {number}: " + "ships sail past tall walls " * 200 for number in range(12)]
"""


@pytest.fixture
def model(server):
    return server.model(4000, script=ANSWER)


@pytest.fixture
def run(server, model, tmp_path):
    def run(program):
        env = {"HOME": str(tmp_path), "PATH": os.defpath, "TRANSOM_CONTEXT_WINDOW": "4000"} | OFFLINE | NO_TRACING
        for maker, url in (("OPENAI", server.url), ("ANTHROPIC", server.url.removesuffix("/v1"))):
            env |= {f"{maker}_BASE_URL": url, f"{maker}_API_KEY": model.key}
        # Frameworks warn of a model's retirement by today's date. Transom's own warnings go to the log.
        command = [sys.executable, "-W", "ignore", "-c", program]
        ran = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)
        assert ran.returncode == 0, ran.stderr[-4000:]
        return ran

    return run


def test_every_recipe_has_a_test():
    assert re.findall("^### (.*)", section("## Frameworks"), re.MULTILINE) == list(LONG_CHATS)


@pytest.mark.parametrize("name", LONG_CHATS)
def test_a_recipe_prints_what_the_page_shows_and_goes_through_rollovers(run, model, name):
    [(code, output)] = examples_in(section(f"### {name}"))
    model.queue(calls("get_context_remaining"))
    ran = run(ONE_LOOP + code + QUESTIONS + LONG_CHATS[name])
    assert (ran.stdout, ran.stderr) == (output, "")
    assert {(tuple(request.tools), request.refused) for request in model.requests} == {(tuple(OWN_TOOLS), None)}
    assert len({request.opening for request in model.requests}) >= 3


def test_langchains_recipe_covers_streams_and_the_responses_api(run, model):
    [(code, _)] = examples_in(section("### LangChain"))
    more = """
async def stream():
    return [chunk async for chunk in model.astream(question)]

for model.use_responses_api in False, True:
    model.invoke(question), list(model.stream(question)), asyncio.run(model.ainvoke(question)), asyncio.run(stream())
"""
    run(ONE_LOOP + code + more)
    assert [request.api for request in model.requests] == ["chat"] * 6 + ["responses"] * 4
    assert all(request.tools == list(OWN_TOOLS) for request in model.requests)


def litellm_verdicts(run, model, asked):
    """For each call, sync and then async: whether Transom managed it, and whether the recipe's check passed it."""
    [(code, _)] = examples_in(section("### LiteLLM's SDK"))
    more = f"""
import os

litellm.suppress_debug_info = True

def check(reply):
    try:
        print(managed(reply) is reply)
    except RuntimeError:
        print(False)
    return reply

async def main():
    for call in {asked}:
        blocking, awaited = (handler, async_handler) if call.pop("takes_handler") else (None, None)
        is_at_root = call["model"].startswith(("anthropic", "ollama"))
        base = os.environ["ANTHROPIC_BASE_URL" if is_at_root else "OPENAI_BASE_URL"]
        call |= dict(messages=messages, max_tokens=100, api_base=base, api_key=os.environ["OPENAI_API_KEY"])
        first = check(litellm.completion(**call, client=blocking))
        call.get("stream") and list(first)
        second = check(await litellm.acompletion(**call, client=awaited))
        call.get("stream") and [chunk async for chunk in second]

asyncio.run(main())
"""
    passed = run(ONE_LOOP + code + more).stdout.splitlines()[3:]
    seen = zip(model.requests[3:], passed, strict=True)
    return [(set(OWN_TOOLS) <= set(request.tools), verdict == "True") for request, verdict in seen]


def test_each_provider_in_the_table_for_litellm_is_managed_sync_and_async(run, model):
    rows = re.findall(r"^\| (`.*?) \| (.*) \|$", section("### LiteLLM's SDK"), re.MULTILINE)
    providers = {name: "handler" in client for names, client in rows for name in re.findall(r"`(\w+)`", names)}
    assert len(providers) > 10
    asked = [
        {"model": f"{name}/any", "takes_handler": takes_handler, "stream": stream}
        for name, takes_handler in providers.items()
        for stream in (False, True)
    ]
    assert litellm_verdicts(run, model, asked) == [(True, True)] * 2 * len(asked)


def test_the_recipes_check_catches_each_way_in_which_litellm_goes_past(run, model):
    managed, caught, unchecked = (True, True), (False, False), (True, False)
    reasoning = {"tools": [{"type": "function", "function": {"name": "read"}}], "reasoning_effort": "low"}
    cases = [
        ({"model": "anthropic/any", "takes_handler": False}, [caught, caught]),
        ({"model": "deepseek/any", "takes_handler": False, "stream": True}, [caught, caught]),
        ({"model": "cloudflare/any", "takes_handler": True}, [caught, caught]),
        ({"model": "openai/gpt-6.2-sol", "takes_handler": False, **reasoning}, [caught, caught]),
        ({"model": "openai/gpt-6.2-sol", "takes_handler": True, **reasoning}, [managed, caught]),
        ({"model": "openai/gpt-5-codex", "takes_handler": True}, [managed, caught]),
        ({"model": "ollama_chat/any", "takes_handler": True}, [unchecked, unchecked]),
    ]
    assert litellm_verdicts(run, model, [call for call, _ in cases]) == [one for _, pair in cases for one in pair]


def test_a_framework_that_ignores_a_wrapped_client_gives_it_no_chance_to_warn(run, model):
    """`isinstance` reads `__class__`, and so does much code that goes on to use a client."""
    program = """
import os, litellm, openai, transom
from langchain_openai import ChatOpenAI

def watched(target):
    class Watched(type(target)):
        def __getattribute__(self, name):
            touched.add(name)
            return super().__getattribute__(name)

    target.__class__ = Watched
    return target

litellm.suppress_debug_info = True
touched = set()
completions, client = watched(transom.wrap(openai.OpenAI()).chat.completions), watched(transom.wrap(openai.OpenAI()))
for given in completions, client:
    asyncio.run(ChatOpenAI(model="any", client=given).ainvoke("Hi"))
print(touched)
call = dict(messages=[dict(role="user", content="Hi")], api_key=os.environ["OPENAI_API_KEY"], client=client)
litellm.completion("deepseek/any", **call, api_base=os.environ["OPENAI_BASE_URL"])
litellm.completion("anthropic/any", **call, max_tokens=100)
print(touched)
"""
    ran = run(ONE_LOOP + program)
    assert ran.stdout.splitlines() == ["set()", "{'__class__'}"]
    assert [request.tools for request in model.requests] == [[]] * 4


def test_litellms_gemini_and_a_websocket_each_get_a_warning(run):
    ran = run("""
import contextlib, os, httpx, litellm, openai, transom
from litellm.llms.custom_httpx.http_handler import HTTPHandler

handler, client = HTTPHandler(client=transom.wrap(httpx.Client())), transom.wrap(openai.OpenAI())
call = dict(messages=[dict(role="user", content="Hi")], api_base=os.environ["OPENAI_BASE_URL"], api_key="k")
for _ in range(2):
    # The scripted upstream has neither route.
    with contextlib.suppress(litellm.NotFoundError):
        litellm.completion("gemini/any", **call, client=handler)
    with contextlib.suppress(Exception), client.responses.connect():
        pass
""")
    gemini, websocket = ran.stderr.splitlines()
    assert "an API that the library does not manage" in gemini
    assert "WebSocket" in websocket
