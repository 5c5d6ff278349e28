"""`wrap` on clients that sign each body for AWS. The keys are dummies, and the clients' transport opens no socket."""

import hashlib
import inspect
import json

import anthropic
import httpx2
import openai
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from openai.providers import bedrock

from tests.harness import Model, calls, read
from transom import Config, Transom, wrap

URL = "http://aws.test"
SECRETS = {"AKIAONE": "first secret", "AKIATWO": "second secret"}
NOTE = "The gate is on the north side."

pytestmark = pytest.mark.usefixtures("no_traceback")


def signer_if_valid(request):
    """Signs what has arrived once more, as AWS does, and compares."""
    parts = dict(part.split("=") for part in request.headers["authorization"].replace(",", "").split()[1:])
    key, _, region, service, _ = parts["Credential"].split("/")
    headers = {name: request.headers.get(name, "") for name in parts["SignedHeaders"].split(";")}
    digest = hashlib.sha256(request.content).hexdigest()
    again = AWSRequest(request.method, str(request.url), headers, request.content)
    again.context["timestamp"] = headers["x-amz-date"]
    auth = SigV4Auth(Credentials(key, SECRETS[key]), service, region)
    signature = auth.signature(auth.string_to_sign(again, auth.canonical_request(again)), again)
    return key if signature == parts["Signature"] and headers.get("x-amz-content-sha256", digest) == digest else None


class Aws:
    def __init__(self):
        self.model, self.signers = Model(4000), []

    def __call__(self, http):
        self.signers.append(signer_if_valid(http))
        if not self.signers[-1]:
            return httpx2.Response(403, json={"message": "The signature does not match."})
        if http.method == "GET":
            return httpx2.Response(404, json={})
        request = read("messages" if http.url.path.endswith("/messages") else "chat", json.loads(http.content))
        return httpx2.Response(200, json=self.model.whole(request, self.model.answer(request)))


def client_of(kind, http):
    if issubclass(kind, openai.OpenAI | openai.AsyncOpenAI):
        keys = {"access_key_id": "AKIAONE", "secret_access_key": SECRETS["AKIAONE"]}
        return kind(provider=bedrock(region="us-east-1", base_url=f"{URL}/v1", **keys), http_client=http)
    keys = {"aws_access_key": "AKIAONE", "aws_secret_key": SECRETS["AKIAONE"], "aws_region": "us-east-1"}
    workspace = {"workspace_id": "w"} if "AWS" in kind.__name__ else {}
    return kind(base_url=URL, http_client=http, **keys, **workspace)


async def say(client, history):
    history.append({"role": "user", "content": f"Question {len(history)}."})
    route = client.chat.completions if hasattr(client, "chat") else client.messages
    reply = route.create(model="any", messages=history, max_tokens=50)
    reply = await reply if inspect.isawaitable(reply) else reply
    text = reply.choices[0].message.content if hasattr(reply, "choices") else reply.content[0].text
    history.append({"role": "assistant", "content": text})


@pytest.fixture
def aws():
    return Aws()


@pytest.fixture
def engine():
    reports = []
    with Transom(Config(), store=":memory:", context_window=4000, on_report=reports.append) as engine:
        engine.reports = reports
        yield engine


@pytest.mark.parametrize(
    "kind",
    [
        anthropic.AnthropicAWS,
        anthropic.AsyncAnthropicAWS,
        anthropic.AnthropicBedrockMantle,
        anthropic.AsyncAnthropicBedrockMantle,
        openai.OpenAI,
        openai.AsyncOpenAI,
    ],
    ids=lambda kind: kind.__name__,
)
async def test_every_call_is_signed_and_the_conversation_goes_on(kind, aws, engine):
    http = (httpx2.AsyncClient if "Async" in kind.__name__ else httpx2.Client)(transport=httpx2.MockTransport(aws))
    client, history = wrap(client_of(kind, http), engine), []
    aws.model.queue(calls("context_notes", action="write", name="plan", text=NOTE), "Noted.")
    await say(client, history)
    aws.model.queue(calls("context_notes", action="read", name="plan"), "Read.")
    await say(client, history)
    assert NOTE in aws.model.requests[-1].last.text
    assert set(aws.signers) == {"AKIAONE"}


async def test_a_copy_with_other_credentials_signs_with_those_and_is_another_tenant(aws, engine):
    first = wrap(client_of(anthropic.AnthropicAWS, httpx2.Client(transport=httpx2.MockTransport(aws))), engine)
    second = first.with_options(aws_access_key="AKIATWO", aws_secret_key=SECRETS["AKIATWO"])
    for client, key in (second, "AKIATWO"), (first, "AKIAONE"):
        aws.signers.clear()
        await say(client, [])
        assert set(aws.signers) == {key}
    assert len({report.tenant for report in engine.reports}) == 2


async def test_a_signed_request_through_a_wrapped_http_client_goes_as_it_is_with_a_warning(aws, engine, caplog):
    await say(client_of(anthropic.AnthropicAWS, wrap(httpx2.Client(transport=httpx2.MockTransport(aws)), engine)), [])
    assert (aws.signers, aws.model.requests[0].tools) == (["AKIAONE"], [])
    assert "Wrap the SDK's client, not its HTTP client." in caplog.text
