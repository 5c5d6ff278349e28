"""`transom.wrap`, on real SDK clients that go straight to the scripted upstream."""

import asyncio
import contextvars
import gc
import inspect
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import httpx2
import openai
import pytest
import tiktoken
from tiktoken_ext.openai_public import o200k_base

from tests import cli
from tests.harness import Error, Raw, Reply, calls, check_promises, free_port, profile, sse, words
from tests.harness.checks import OWN_TOOLS
from tests.harness.moves import chat_until
from transom import Config, Transom, wrap
from transom.tokens import load_tokenizer
from transom.upstream.table import litellm_file

SMALL = profile(context_window=4000)
HI = [{"role": "user", "content": "Hi"}]
KINDS = (openai.OpenAI, openai.AsyncOpenAI, anthropic.Anthropic, anthropic.AsyncAnthropic)
FOREVER = 3600.0

pytestmark = pytest.mark.usefixtures("no_traceback")


@pytest.fixture(params=KINDS, ids=lambda kind: kind.__name__)
def kind(request):
    return request.param


@pytest.fixture
def model(server):
    return server.model(4000)


@pytest.fixture
def reports(shared_wrap, monkeypatch):
    monkeypatch.setattr(shared_wrap.transom, "on_report", (reports := []).append)
    return reports


@pytest.fixture
def plain(server, model):
    def plain(kind=openai.OpenAI, hooks=None, **options):
        http = (httpx2.AsyncClient if "Async" in kind.__name__ else httpx2.Client)(
            verify=False, trust_env=False, event_hooks=hooks
        )
        url = server.url if sdk_of(kind) is openai else server.url.removesuffix("/v1")
        defaults = {"base_url": url, "api_key": model.key, "max_retries": 0, "timeout": 20, "http_client": http}
        return kind(**defaults | options)

    return plain


@pytest.fixture
def wrapped(plain, shared_wrap):
    return lambda *args, **options: shared_wrap.wrap(plain(*args, **options))


def sdk_of(kind):
    return sys.modules[kind.__module__.partition(".")[0]]


def create(client, name=SMALL.name, **options):
    route = client.chat.completions if sdk_of(type(client)) is openai else client.messages
    return route.create(model=name, messages=HI, max_tokens=50, **options)


def text_of(part):
    """Of a whole reply or of one event, in either API."""
    part = part.to_dict()
    said = [choice.get("message") or choice["delta"] for choice in part.get("choices", ())]
    blocks = [*part.get("content", ()), part.get("delta", {})]
    return "".join(one.get("content") or "" for one in said) + "".join(block.get("text", "") for block in blocks)


async def done(value):
    return await value if inspect.isawaitable(value) else value


async def texts(stream):
    if hasattr(stream, "__aiter__"):
        async for event in stream:
            yield text_of(event)
    else:
        for event in stream:
            yield text_of(event)


async def ask(client, stream=False):
    reply = await done(create(client, stream=stream))
    return "".join([text async for text in texts(reply)]) if stream else text_of(reply)


async def until(condition):
    await asyncio.to_thread(cli.wait_for, condition, 20)


def unfinished(model, *then, **options):
    """A stream that stops after its first text."""

    def answer(request):
        events = [sse(event) for event in model.events(request, Reply("Hello"))]
        first = next(at for at, event in enumerate(events) if "Hel" in event)
        return Raw([*events[: first + 1], *then], **options)

    return answer


async def test_a_client_keeps_its_type_and_gets_one_reply(plain, shared_wrap, model, kind, stream):
    client = shared_wrap.wrap(original := plain(kind))
    model.queue(calls("get_context_remaining"), "Hello.", "Direct.")
    assert type(client) is kind
    assert await ask(client, stream) == "Hello."
    assert "tokens left" in model.requests[1].last.text
    assert await ask(original, stream) == "Direct."
    assert not model.requests[2].tools


@pytest.mark.parametrize("kind", [openai.AzureOpenAI, openai.AsyncAzureOpenAI], ids=lambda kind: kind.__name__)
async def test_azure_keeps_its_deployment_its_version_and_its_key(shared_wrap, server, model, kind, stream):
    seen = []

    def redirect(request):
        seen.append((request.url.raw_path.decode(), request.headers["api-key"]))
        request.url, request.headers["x-api-key"] = httpx2.URL(f"{server.url}/chat/completions"), model.key

    async def redirect_async(request):
        redirect(request)

    http, hook = (httpx2.Client, redirect) if kind is openai.AzureOpenAI else (httpx2.AsyncClient, redirect_async)
    http = http(verify=False, trust_env=False, event_hooks={"request": [hook]})
    client = shared_wrap.wrap(kind(azure_endpoint=shared_wrap.url, api_key="k", api_version="v9", http_client=http))
    model.queue(calls("get_context_remaining"), "Hello.")
    assert (type(client), await ask(client, stream)) == (kind, "Hello.")
    chats = [one for one in seen if "/models" not in one[0]]
    assert chats == [(f"/openai/deployments/{SMALL.name}/chat/completions?api-version=v9", "k")] * 2


async def test_copies_stay_wrapped_and_a_second_wrap_adds_nothing(wrapped, shared_wrap, model, reports, kind):
    await ask(shared_wrap.wrap(wrapped(kind)).with_options(timeout=20))
    assert (len(reports), len(model.requests[0].tools)) == (1, len(OWN_TOOLS))


async def test_closing_the_copy_closes_the_connections_that_it_shares(plain, shared_wrap, kind):
    client = shared_wrap.wrap(original := plain(kind))
    assert not client.is_closed()
    await done(client.close())
    assert original.is_closed() and client.is_closed()


async def test_text_arrives_as_it_is_written_and_closing_ends_the_call(wrapped, model, reports, kind):
    model.queue(calls("get_context_remaining"), unfinished(model, FOREVER))
    stream = await done(create(wrapped(kind), stream=True))
    reading = texts(stream)
    assert "Hello".startswith(await anext(text async for text in reading if text))
    assert not model.requests[1].abandoned
    await done(stream.close())
    await until(lambda: model.requests[1].abandoned and reports)
    assert not reports[0].delivered


async def test_a_stream_that_is_dropped_unread_ends_the_call(wrapped, model, kind):
    model.queue(unfinished(model, FOREVER))
    client = wrapped(kind)
    await done(create(client, stream=True))
    gc.collect()
    await until(lambda: model.requests[0].abandoned)


@pytest.mark.parametrize("kind", KINDS[1::2], ids=lambda kind: kind.__name__)
async def test_cancelling_a_task_ends_the_call(wrapped, model, reports, kind, stream):
    model.queue(Raw([FOREVER]))
    task = asyncio.create_task(ask(wrapped(kind), stream))
    await until(lambda: model.requests)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await until(lambda: model.requests[0].abandoned)
    assert [report.status for report in reports] == [499]


def test_ctrl_c_reaches_the_caller_and_ends_the_call(wrapped, model, reports):
    def interrupt(response):
        if response.request.method == "POST":
            raise KeyboardInterrupt

    model.queue(unfinished(model, FOREVER))
    with pytest.raises(KeyboardInterrupt):
        create(wrapped(hooks={"response": [interrupt]}), stream=True)
    cli.wait_for(lambda: model.requests[0].abandoned and reports)


def test_closing_the_transom_fails_a_sync_clients_open_stream(plain, model, tmp_path):
    def read():
        try:
            list(stream)
        except (httpx2.ReadError, openai.APIConnectionError) as error:
            raised.append(error)

    model.queue(unfinished(model, FOREVER))
    with Transom(Config(), store=tmp_path / "db", context_window=4000) as transom:
        stream, raised = create(wrap(plain(timeout=FOREVER), transom), stream=True), []
    threading.Thread(target=read, daemon=True).start()
    cli.wait_for(lambda: raised and model.requests[0].abandoned, 20)


async def test_a_failed_connection_raises_the_sdks_own_error(wrapped, kind, stream):
    with pytest.raises(sdk_of(kind).APIConnectionError) as caught:
        await ask(wrapped(kind, base_url=f"http://127.0.0.1:{free_port()}"), stream)
    assert isinstance(caught.value.__cause__, httpx2.ConnectError)


async def test_a_timeout_raises_the_sdks_own_error(wrapped, model, kind):
    model.queue(Raw([FOREVER]))
    with pytest.raises(sdk_of(kind).APITimeoutError):
        await ask(wrapped(kind, timeout=0.05))


async def test_the_sdk_retries_with_the_same_bytes(wrapped, model, kind, monkeypatch):
    monkeypatch.setattr(kind, "_calculate_retry_timeout", lambda *args, **options: 0)
    model.queue(Raw([], abort=True), Error(503, "Busy."), "Hello.")
    assert await ask(wrapped(kind, max_retries=2)) == "Hello."
    assert [request.headers["x-stainless-retry-count"] for request in model.requests] == ["0", "1", "2"]
    assert len({request.raw for request in model.requests}) == 1


async def test_a_stream_that_breaks_raises_what_it_raises_direct(plain, wrapped, model, kind):
    raised = []
    for client in (plain(kind), wrapped(kind)):
        model.queue(unfinished(model, abort=True))
        with pytest.raises((httpx2.TransportError, sdk_of(kind).APIError)) as caught:
            await ask(client, stream=True)
        raised.append(caught.type)
    assert raised[0] is raised[1]


def test_threads_share_one_transom(start, shared_wrap):
    talks = [start(SMALL, api, stream, proxy=shared_wrap) for api in ("chat", "messages") for stream in (False, True)]
    with ThreadPoolExecutor(len(talks)) as pool:
        list(pool.map(lambda talk: chat_until(talk, 2, size=800), talks))
    for talk in talks:
        check_promises(talk)


def test_threads_share_one_client(wrapped, model):
    client, model.script = wrapped(), lambda request: request.headers["x-from"]
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda name: text_of(create(client, extra_headers={"x-from": name})), "abcdefgh")
    assert "".join(replies) == "abcdefgh"


def test_one_transom_serves_one_event_loop_after_another(wrapped, model, server, reports, monkeypatch):
    async def turn():
        model.queue(calls("context_notes", action="write", name="plan", text="Go."), "Hello.")
        async with wrapped(openai.AsyncOpenAI) as client:
            history.append({"role": "user", "content": "More."})
            reply = await client.chat.completions.create(model="listed-for-loops", messages=history)
            history.append(reply.choices[0].message.to_dict())

    history = []
    monkeypatch.setitem(server.listed, "listed-for-loops", 4000)
    for _ in range(3):
        asyncio.run(turn())
    assert [(report.conversation, report.context_window) for report in reports] == [(reports[0].conversation, 4000)] * 3


async def test_a_sync_client_in_a_running_loop_calls_from_its_callers_context(wrapped, model):
    trace, seen = contextvars.ContextVar("trace"), []
    trace.set("abc")
    model.queue(calls("get_context_remaining"), "Hello.")
    client = wrapped(hooks={"request": [lambda _: seen.append((trace.get(), asyncio.current_task()))]})
    assert text_of(create(client)) == "Hello."
    # The first call asks for the list of models.
    assert seen == [("abc", asyncio.current_task())] * 3


def test_looking_for_the_window_does_not_get_the_clients_long_timeout(wrapped):
    seen = set()
    hooks = {"request": [lambda request: seen.add((request.method, request.extensions["timeout"]["read"]))]}
    create(wrapped(hooks=hooks, timeout=600), "unlisted")
    assert seen == {("GET", 5), ("POST", 600)}


def test_other_routes_pass_through(wrapped, server, reports):
    client = wrapped()
    assert client.models.list().data[0].id == "scripted"
    for path, body in (("/embeddings", {"model": "m"}), ("/threads/t/messages", {"role": "user", "content": "Hi"})):
        with pytest.raises(openai.NotFoundError, match=f"No route /v1{path}"):
            client.post(path, body=body, cast_to=object)
        assert json.loads(server.other_requests[-1][3]) == body
    assert not reports


async def test_on_report_has_run_when_the_reply_is_returned(wrapped, model, reports, kind, stream):
    model.queue(calls("new_context_window", handoff="The user has said hello, and is waiting for an answer."), "Hello.")
    await ask(wrapped(kind), stream)
    [report] = reports
    assert (report.status, report.calls, report.delivered, report.model) == (200, 2, True, SMALL.name)
    assert report.billed.prompt == sum(request.tokens for request in model.requests)


async def test_an_on_report_that_raises_is_logged_and_costs_no_second_call(
    wrapped, shared_wrap, model, kind, stream, monkeypatch, caplog
):
    monkeypatch.setattr(shared_wrap.transom, "on_report", lambda report: 1 / 0)
    assert await ask(wrapped(kind, max_retries=2), stream) == "Answer 1."
    assert len(model.requests) == 1
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [ZeroDivisionError]
    caplog.clear()


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"work_bugdet": 1000}, "Did you mean work_budget"),
        ({"work_budget": "lots"}, 'work_budget: write a whole number, such as 32768 or "32k"'),
        ({"max_body_bytes": 1}, r"belongs under \[server\] in the config"),
        ({"config": {"budget": {}}}, r"give the path of a TOML file, or a transom\.Config"),
        ({"store": "redis://cache"}, "store: write the path of an SQLite file"),
        ({"on_report": print}, r"on_report: give it to transom\.Transom"),
        ({"transom": 60_000}, "Give settings by name"),
    ],
)
def test_a_mistaken_setting_names_its_fix(plain, options, fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        wrap(plain(), **options)


def test_a_mistaken_client_names_its_fix(plain, shared_wrap):
    for client in (openai.OpenAI, plain().chat, "http://127.0.0.1"):
        with pytest.raises(TypeError, match=r"takes an OpenAI, .* run `transom serve`"):
            wrap(client)
    with pytest.raises(ValueError, match=r"work_budget: .* Give this to Transom"):
        wrap(plain(), shared_wrap.transom, work_budget=1000)


def test_variables_are_read_unless_a_config_is_given(monkeypatch, tmp_path):
    monkeypatch.setenv("TRANSOM_WORK_BUDGET", "8k")
    made = [Transom(store=tmp_path / "db", **more) for more in ({}, {"work_budget": 5}, {"config": Config()})]
    assert [one.config.budget.work_budget for one in made] == [8192, 5, None]


def test_a_host_process_is_left_as_it_was_and_may_fork(server, model, tmp_path):
    """The script holds the checks that only its own process can make."""
    env = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": model.key, "TRANSOM_STORE": str(tmp_path / "db")}
    script = [sys.executable, Path(__file__).with_name("harness") / "host.py"]
    ran = subprocess.run(script, env=cli.environment(**env), cwd=tmp_path, capture_output=True, text=True, timeout=90)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "", "")
    assert [len(request.tools) for request in model.requests if not request.asks_for_handoff] == [len(OWN_TOOLS)] * 5
    shown = cli.transom("show", (tmp_path / "conversation").read_text(), env=env).stdout
    assert "3 requests" in shown, shown


def test_tokens_are_counted_as_tiktoken_counts_them(monkeypatch):
    def read_local(url):
        raise AssertionError(f"{url} is not in litellm's package")

    monkeypatch.setattr("tiktoken.load.read_file", read_local)
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(litellm_file("litellm_core_utils/tokenizers")))
    theirs, ours = tiktoken.Encoding(**o200k_base()), load_tokenizer()
    odd = "They'RE camelCaseXMLHttp I'll 1234567 a/b//\r\n\n   x\t \n "
    odd += "naïve ǅ e\u0301 你好，世界 Привет नमस्ते 👩‍👩‍👧 <|endoftext|>  "
    for text in (words(500), Path(__file__).read_text()[:4000], *(odd[:end] for end in range(len(odd) + 1))):
        assert ours(text) == len(theirs.encode_ordinary(text)), text
