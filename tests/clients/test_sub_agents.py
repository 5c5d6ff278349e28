"""Real agents' sub-agents, which Transom knows by their headers."""

import pytest

from tests.harness import Call, Reply

from .codex_calls import with_codex_calls
from .programs import CLIENTS, Home
from .scenario import asks_for_title, write_files

PROMPT, TASK = "Have it counted.", "Count the words."
LIMIT = 10_000_000
DELEGATIONS = {
    "opencode": [Call("task", {"description": "Count", "prompt": TASK, "subagent_type": "general"})],
    "codex-openai": [
        Call("collaboration.spawn_agent", {"task_name": "count", "message": TASK, "fork_turns": "none"}),
        Call("collaboration.wait_agent"),
    ],
}


@pytest.mark.parametrize("name", DELEGATIONS)
def test_a_sub_agent_has_its_own_windows_and_its_parents_spending_limit(name, server, proxy, tap, tmp_path):
    client, parent, child = CLIENTS[name], [], []
    parent_replies = [*(Reply(calls=[call]) for call in DELEGATIONS[name]), Reply("Done.")]
    child_replies = [
        *(Reply(calls=[client.read(f"file{n}.txt")]) for n in range(2)),
        Reply(calls=[Call("new_context_window")]),
        Reply("Many.", usage=(10_000, LIMIT * 9 // 10)),
    ]

    def script(request):
        if asks_for_title(request):
            return Reply("A count")
        seen, replies = (parent, parent_replies) if PROMPT in request.text else (child, child_replies)
        seen.append(request)
        return replies[len(seen) - 1]

    model = server.model(client.profile.settings["context_window"])
    model.script = with_codex_calls(model, script)
    home = Home(tmp_path, tap.url, client.profile.name, model.key)
    write_files(home.project, 6000)
    assert "Done." in home.run(*client.commands(home, [PROMPT]))

    assert not [request.refused for request in model.requests if request.refused]
    assert "total budget" in parent[-1].text and "total budget" not in parent[0].text
    assert parent[0].identity["Thread id"] != child[0].identity["Thread id"]
    assert [len({request.window for request in seen}) for seen in (parent, child)] == [1, 2]
    assert all(TASK in request.raw.decode() for request in child)


@pytest.fixture
def proxy(launch):
    return launch({"rollout": {"limit_tokens": LIMIT}})
