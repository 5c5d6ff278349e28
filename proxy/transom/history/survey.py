"""Where things are in a history. An opening is tried with several tails, and this is worked out once for them all."""

from collections import defaultdict
from functools import cached_property
from operator import attrgetter

import msgspec

from transom.history.history import History
from transom.history.kinds import Kind
from transom.history.traits import CallTraits, traits_of

MOST_CALLS_READ = 2000
_PLAIN = frozenset([Kind.TYPED])


class Use(msgspec.Struct, gc=False):
    """One call of a tool, and where its result is."""

    call: CallTraits
    at: int
    answered_at: int | None


class Survey:
    """It covers the messages before `horizon`."""

    def __init__(self, history: History, horizon: int) -> None:
        self.traits = traits = traits_of(history, horizon)
        self.unusual = [
            at
            for at, one in enumerate(traits)
            if not one.kinds <= _PLAIN or one.running or one.changes_tools or one.compaction or one.rejected
        ]
        """All but the plain requests, replies, calls and results, which are most of a long history."""
        self.typed = [at for at in range(history.head, len(traits)) if traits[at].typed]
        """The messages that hold something which the user typed."""
        self.standing = {subject: at for at in self.unusual if at >= history.head for subject in traits[at].subjects}
        """Where the newest block on each subject is."""
        self.tools = frozenset[str]().union(*set(map(attrgetter("tools"), traits)))
        """All that were called."""

    @cached_property
    def uses(self) -> list[Use]:
        """The most recent ones, newest first. Some servers repeat an id, so each result answers one call."""
        uses: list[Use] = []
        results: dict[str, list[int]] = defaultdict(list)
        for at in reversed(range(len(self.traits))) if self.tools else ():
            one = self.traits[at]
            for call_id in one.ended:
                results[call_id].append(at)
            if one.calls:
                for call in reversed(one.calls):
                    answers = results.pop(call.id, None)
                    uses.append(Use(call, at, answers.pop(0) if answers else None))
                    if answers:
                        results[call.id] = answers
                if len(uses) >= MOST_CALLS_READ:
                    break
        return uses[:MOST_CALLS_READ]
