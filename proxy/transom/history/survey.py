"""Where things are in a history. An opening is tried with several tails, and this is worked out once for them all."""

from collections import defaultdict
from functools import cached_property
from itertools import compress, count
from operator import attrgetter

import msgspec

from transom.history.history import History
from transom.history.traits import CallTraits, Traits, traits_of

MOST_CALLS_READ = 2000


class Use(msgspec.Struct, gc=False):
    """One call of a tool, and where its result is."""

    call: CallTraits
    at: int
    answered_at: int | None


class Survey:
    """It covers the messages before `horizon`."""

    def __init__(self, history: History, horizon: int) -> None:
        self.traits = traits = traits_of(history, horizon)
        self.unusual = _where("is_unusual", traits, 0)
        self.typed = _where("typed", traits, history.head)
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


def _where(trait: str, traits: list[Traits], start: int) -> list[int]:
    """The messages from `start` on that have this trait. It runs no Python code for each."""
    return list(compress(count(start), map(attrgetter(trait), traits[start:])))
