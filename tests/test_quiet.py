"""A window without Transom's tools: what the model is told, and a subscription login, which makes one."""

import pytest

from tests.harness import profile
from tests.harness.moves import chat_until

SMALL = profile(context_window=6000)
QUIET = profile(context_window=6000, tools=False)
NO_NOTES = profile(context_window=6000, history_notes=False)


@pytest.mark.parametrize("settings", [SMALL, QUIET, NO_NOTES], ids=["notes", "quiet", "no notes"])
def test_the_ask_speaks_of_notes_only_to_a_model_that_has_them(start, settings):
    talk = start(settings)
    chat_until(talk, 2)
    (ask,) = talk.asks[0].fragments("handoff_request")
    assert "It keeps the system prompt" in ask
    assert ("notes" in ask) == (settings is SMALL)
