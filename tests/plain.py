"""Plain HTTP, for requests that no SDK would send."""

import http.client
import json
import time
from contextlib import closing
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from tests.harness import APIS, Watch


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)

    def error(self, api="chat"):
        """Its message, once its shape is known to be that API's."""
        body = self.json()
        assert self.headers["content-type"].startswith("application/json")
        if api == "messages":
            assert body["type"] == "error" and body["error"]["type"].endswith(("_error", "_too_large")), body
        else:
            assert body.keys() == {"error"} and body["error"].keys() == {"message", "type", "param", "code"}, body
        return body["error"]["message"]


def call(proxy, path, body=None, key=None, headers=None, method=None):
    """`path` may be the name of an API. A body that is not bytes goes as JSON. A prepared handoff is waited for."""
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    given = {"content-type": "application/json", **({"authorization": f"Bearer {key}"} if key else {})}
    watch = Watch(proxy)
    with closing(http.client.HTTPConnection("127.0.0.1", proxy.port, timeout=90)) as connection:
        method = method or ("GET" if body is None else "POST")
        connection.request(method, APIS.get(path, path), body, given | (headers or {}))
        response = connection.getresponse()
        answer = Answer(response.status, response.headers, response.read())
    if answer.status == 200:
        watch.settle(answer.headers)
    return answer


def history_field(api):
    return "input" if api == "responses" else "messages"


def asking(api, model="scripted", text="Hello", **fields):
    needed = {"max_tokens": 200} if api == "messages" else {}
    return {"model": model, history_field(api): [{"role": "user", "content": text}], **needed, **fields}


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.03)
    return result


def metrics(proxy, key=None):
    """Such as {"transom_hidden_rounds_total": 1, "transom_requests_total chat 200": 2}."""
    families = text_string_to_metric_families(call(proxy, "/metrics", key=key).body.decode())
    return {" ".join([one.name, *one.labels.values()]): one.value for family in families for one in family.samples}


def log_lines(proxy, **wanted):
    lines = map(json.loads, proxy.log.splitlines())
    return [line for line in lines if wanted.items() <= line.items()]
