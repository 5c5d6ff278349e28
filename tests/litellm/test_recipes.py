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
# An async HTTP client cannot move to another event loop, with Transom or without.
ONE_LOOP = "import asyncio; asyncio.run = asyncio.Runner().run\n"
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


def test_each_provider_in_the_table_for_litellm_is_managed_sync_and_async(run, model):
    rows = re.findall(r"^\| (`.*?) \| (.*) \|$", section("### LiteLLM's SDK"), re.MULTILINE)
    providers = {name: "HTTPHandler" in client for names, client in rows for name in re.findall(r"`(\w+)`", names)}
    assert len(providers) > 10
    run(f"""
import asyncio, os, httpx, litellm, openai
from litellm.llms.custom_httpx.http_handler import AsyncHTTPHandler, HTTPHandler
from transom import wrap

async def main():
    handlers = HTTPHandler(client=wrap(httpx.Client())), AsyncHTTPHandler(client=wrap(httpx.AsyncClient()))
    clients = wrap(openai.OpenAI()), wrap(openai.AsyncOpenAI())
    for provider, takes_handler in {providers}.items():
        base = os.environ["ANTHROPIC_BASE_URL" if provider in ("anthropic", "ollama_chat") else "OPENAI_BASE_URL"]
        call = dict(model=provider + "/any", api_base=base, api_key=os.environ["OPENAI_API_KEY"])
        call["messages"] = [dict(role="user", content="Hi")]
        blocking, awaited = handlers if takes_handler else clients
        litellm.completion(**call, client=blocking)
        await litellm.acompletion(**call, client=awaited)

asyncio.run(main())
""")
    assert [request.tools for request in model.requests] == [list(OWN_TOOLS)] * 2 * len(providers)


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
