import os
from contextlib import ExitStack

import pytest

from tests.harness import Proxy, check_no_traceback

from .server import llama_server

WINDOW = 2048


def variable(name):
    return os.getenv(name) or pytest.skip(f"{name} is not set: see tests/llama/targets.mk")


@pytest.fixture
def serve(tmp_path):
    """Starts llama-server, and Transom before it. Gives both URLs. These models are small, so `tools` is a setting."""

    def serve(model, tools):
        variable("LLAMA_SERVER")
        template = variable("LLAMA_TEMPLATE") if tools else None
        upstream = stack.enter_context(llama_server(variable(model), WINDOW, tmp_path, template))
        proxies.append(stack.enter_context(Proxy(upstream, tmp_path, {"budget": {"tools": True}} if tools else None)))
        return upstream, proxies[-1].url

    proxies = []
    with ExitStack() as stack:
        yield serve
    for proxy in proxies:
        check_no_traceback(proxy.log)


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for _, figures in report.user_properties:
            terminalreporter.write_line(f"{report.head_line}: {figures}")
