"""The kind of key that reads only metrics."""

import re
import tomllib

import pytest
from typer.testing import CliRunner

from tests.plain import asking, call, metrics
from transom import Config
from transom.cli.main import make_app


@pytest.mark.parametrize("forward_keys", [False, True])
def test_a_metrics_key_reads_metrics_and_does_nothing_else(launch, server, forward_keys):
    made = CliRunner().invoke(make_app(), ["key", "new", "prometheus", "--metrics"])
    key = re.search(r"sk-transom-\S+", made.stderr)[0]
    proxy = launch(tomllib.loads(made.stdout) | {"server": {"forward_keys": forward_keys}})
    before = len(server.default.requests), len(server.other_requests)

    assert call(proxy, "chat", asking("chat"), key).status == 403
    for path in ("/v1/models", "/ui/api/conversations"):
        assert call(proxy, path, key=key).status == 403
    assert call(proxy, "/v1/transom/conversations?all=true", key=key, method="DELETE").status == 403
    assert "set-cookie" not in call(proxy, "/ui", f"key={key}".encode()).headers
    assert (len(server.default.requests), len(server.other_requests)) == before

    assert metrics(proxy, key)["transom_requests_total chat 403"] == 1
    assert call(proxy, "/metrics").status == 401


@pytest.mark.parametrize("more", [{"admin": True}, {"models": ["gpt-*"]}])
def test_a_metrics_key_cannot_be_given_other_rights(more):
    with pytest.raises(ValueError, match="only reads /metrics"):
        Config(keys={"prometheus": {"sha256": "0" * 64, "metrics": True, **more}})
