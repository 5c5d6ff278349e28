"""Codex cannot be told not to compact, so Transom must give it no cause to."""

from tests.harness import Raw, Reply, sse

from .programs import CLIENTS, Home

SEALED = "A" * 1_800_000  # Codex takes this for more tokens than its window holds


def test_codex_does_not_compact_over_old_reasoning(server, tap, tmp_path):
    client, model = CLIENTS["codex"], server.model()

    def think(request):
        events = model.events(request, Reply("Thought it through.", reasoning="At length."))
        events[-1]["response"]["output"][0]["encrypted_content"] = SEALED
        return Raw([sse(event) for event in events])

    model.queue(think, Reply(calls=[client.read("/dev/null")]))
    home = Home(tmp_path, tap.url, client.profile.name, model.key)
    for command in client.commands(home, ["Think.", "Act."]):
        home.run(command)

    assert [visit.sent.last.role for visit in tap.visits] == ["user", "user", "tool"]
    assert SEALED.encode() in tap.visits[-1].body
