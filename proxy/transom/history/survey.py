"""Where things are in a history. An opening is tried with several tails, and this is worked out once for them all."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice

import msgspec

from transom.history.history import History
from transom.history.traits import CallTraits, Traits, traits_of

MOST_CALLS_READ = 2000


class Use(msgspec.Struct, gc=False):
    """One call of a tool, and where its result is."""

    call: CallTraits
    at: int
    number: int
    """Its place among the calls of its message."""
    answered_at: int | None


class Survey:
    """It covers the messages before `horizon`."""

    def __init__(self, history: History, horizon: int) -> None:
        self.traits = traits = traits_of(history, horizon)
        self.unusual = [
            at
            for at, one in enumerate(traits)
            if one.kinds or one.running or one.changes_tools or one.compaction or one.rejected
        ]
        """All but the plain replies, calls and results, which are most of a long history."""
        after_head = [at for at in self.unusual if at >= history.head]
        self.typed = [at for at in after_head if traits[at].typed]
        """The messages that hold something which the user typed."""
        self.standing = {subject: at for at in after_head for subject in traits[at].subjects}
        """Where the newest block on each subject is."""

    @cached_property
    def uses(self) -> list[Use]:
        """The most recent ones, newest first."""
        return list(islice(_uses(self.traits), MOST_CALLS_READ))


def _uses(traits: list[Traits]) -> Iterator[Use]:
    """Some servers repeat an id, so each result answers one call."""
    results: dict[str, list[int]] = {}
    for at in reversed(range(len(traits))):
        one = traits[at]
        for call_id in one.ended:
            results.setdefault(call_id, []).append(at)
        number = len(one.calls)
        for call in one.calls[::-1]:
            number -= 1
            answers = results.get(call.id)
            yield Use(call, at, number, answers.pop(0) if answers else None)
