"""A request that goes past Transom says so, and Anthropic's tool runner does not go past it."""

import json
import subprocess
import sys

import anthropic
import httpx2
import pytest

from tests import cli
from tests.harness import Error, calls, model_app, profile, serving, words
from tests.harness.checks import OWN_TOOLS
from tests.plain import asking, call
from transom import Config, Transom, TransomMiddleware, wrap

SMALL = profile(context_window=4000)
HEADER = "x-transom-unmanaged"
HI = [{"role": "user", "content": "Hi"}]
CAUSES = [
    ({"thread": {"type": "create"}}, {}, "held by the provider"),
    ({"compaction": {"type": "summarize"}}, {}, "asks the provider to truncate, compact or edit"),
    ({}, {"x-transom": "off"}, "x-transom: off"),
]

pytestmark = pytest.mark.usefixtures("no_traceback")


@pytest.fixture
def engine():
    with Transom(Config(server={"max_body_bytes": 10_000}), store=":memory:", context_window=4000) as engine:
        yield engine


def claude(url, model):
    http = httpx2.Client(verify=False, trust_env=False)
    return anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key=model.key, max_retries=0, http_client=http)


def through(door, model):
    return getattr(door, "wrap", lambda client: client)(claude(door.url, model))


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "transom"]


@pytest.mark.parametrize(("fields", "headers", "cause"), CAUSES, ids=["thread", "compaction", "off"])
def test_each_door_names_the_cause_in_a_header_also_on_an_error(door, server, fields, headers, cause):
    model = server.model()
    create = through(door, model).messages.with_raw_response.create
    request = {"model": SMALL.name, "max_tokens": 50, "messages": HI}
    model.queue("Hello.", Error(400, "No."))
    assert cause in create(**request, extra_body=fields, extra_headers=headers).headers[HEADER]
    with pytest.raises(anthropic.BadRequestError) as refusal:
        create(**request, extra_body=fields, extra_headers=headers)
    assert cause in refusal.value.response.headers[HEADER]
    assert HEADER not in create(**request).headers


def test_the_server_warns_once_for_each_cause(server, launch):
    proxy, model = launch(), server.model()
    for fields, headers, _ in CAUSES * 2:
        assert call(proxy, "messages", asking("messages", **fields), model.key, headers).status == 200
    warned = [line for line in proxy.log.splitlines() if "A request was not managed." in line]
    assert [cause in line for (*_, cause), line in zip(CAUSES, warned, strict=True)] == [True] * 3


def test_a_program_with_no_logging_set_up_sees_the_warning_once(server, tmp_path):
    program = """
import httpx2, sys, transom
with transom.wrap(httpx2.Client(base_url=sys.argv[1], verify=False), store=":memory:") as http:
    for _ in range(2):
        http.post("/chat/completions", json={"model": "m", "messages": [{"role": "user", "content": "Hi"}]},
                  headers={"x-transom": "off"})
"""
    command = [sys.executable, "-c", program, server.url]
    ran = subprocess.run(command, env=cli.environment(), cwd=tmp_path, capture_output=True, text=True, timeout=90)
    assert ran.stderr == "A request was not managed. It has the header x-transom: off.\n"


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1beta/models/m:streamGenerateContent", b"{}", "an API that the library does not manage"),
        ("/model/m/converse", b"{}", "an API that the library does not manage"),
        ("/v1/responses", b'{"prompt": {"id": "p"}, "input": "Hi"}', "names no model"),
        ("/v1/chat/completions", [json.dumps(asking("chat")).encode()], "given as a stream"),
        ("/v1/embeddings", b'{"model": "m"}', None),
        ("/v1/threads/t/messages", b'{"role": "user"}', None),
    ],
)
def test_a_wrapped_client_says_which_model_calls_it_cannot_manage(engine, caplog, path, body, cause):
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, content=request.read()))
    http = wrap(httpx2.Client(base_url="http://model.test", transport=transport), engine)
    for _ in range(2):
        response = http.post(path, content=iter(body) if isinstance(body, list) else body)
        assert response.content == (body[0] if isinstance(body, list) else body)
        assert cause in response.headers[HEADER] if cause else HEADER not in response.headers
    assert [cause in warning for warning in warnings_in(caplog)] == ([True] if cause else [])


def test_the_middleware_says_which_model_calls_it_gives_to_the_app(server, engine, caplog):
    model = server.model()
    with serving(TransomMiddleware(model_app(server.url), engine, paths=["/v1/chat/completions"])) as url:
        large = asking("chat", padding=words(5000))
        assert (
            "max_body_bytes" in httpx2.post(f"{url}/v1/chat/completions", json=large, trust_env=False).headers[HEADER]
        )
        unlisted = claude(url, model).messages.with_raw_response.create(model="m", max_tokens=9, messages=HI)
        assert "not among the middleware's paths" in unlisted.headers[HEADER]
    assert len(warnings_in(caplog)) == 2


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_anthropics_tool_runner_is_managed_through_a_rollover(door, server, stream):
    @anthropic.beta_tool
    def read(path: str) -> str:
        """Read a file."""
        return f"{path}: {words(600)}"

    model = server.model(4000)
    model.queue(*(calls("read", path=f"file{number}") for number in range(8)), "All read.")
    runner = through(door, model).beta.messages.tool_runner(
        model=SMALL.name, max_tokens=200, tools=[read], messages=[{"role": "user", "content": "Read."}], stream=stream
    )
    assert runner.until_done().content[0].text == "All read."
    assert [request.refused for request in model.requests if request.refused] == []
    assert all("thread" not in request.body and request.tools == ["read", *OWN_TOOLS] for request in model.requests)
    assert len(model.requests) - len(model.asks) == 9
    assert model.requests[-1].opening
