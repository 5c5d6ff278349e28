"""Asking the store for the steps whose replies a request echoes. `history/proofs.py` and `choice.py` judge them."""

from collections.abc import AsyncIterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from transom.history.choice import beats_doubtful, beats_provisional, best_of, is_doubtful
from transom.history.compaction import after_compaction, compacted_step
from transom.history.history import History
from transom.history.items import Role
from transom.history.keys import Keys, Sender, exact_key, keys_at, session_key
from transom.history.match import Match, Proof, compare, is_exact
from transom.history.older_steps import match_without_outline
from transom.history.outline import Outline
from transom.history.proofs import proof_of, rule_of
from transom.history.steps import Step, Window
from transom.store.store import Store
from transom.threads import in_thread

# The newest reply nearly always decides. Each further batch of replies is one query, and 256 are tried in all.
_BATCHES = (1, 8, 23, 56, 56, 56, 56)
_REPLIES_BEHIND_A_DOUBTFUL_ECHO = 8
# A diff takes time in proportion to the history, so one request makes only this many.
_MOST_DIFFS = 48
_MOST_MESSAGES_ON_THE_LOOP = 10_000


class Continued(NamedTuple):
    match: Match
    window: Window
    """The window after the step, as it is stored."""


class _Echoed(NamedTuple):
    """An assistant message of the history, and the steps under each of its keys."""

    position: int
    keys: Keys
    steps: Mapping[int, list[Step]]


class StepSearch:
    def __init__(self, store: Store, sender: Sender, history: History, only_older_formats: bool = False) -> None:
        self._store = store
        self._sender = sender
        self._history = history
        self._only_older_formats = only_older_formats
        self._diffs_left = _MOST_DIFFS
        self._has_met_a_tie = False
        self.near_miss: Match | None = None
        """The step with the latest echo that the request resembles, but is not proved to continue."""
        self.store_failed = False
        """Only memory could be searched, so this request's step will be provisional."""

    async def in_memory(self) -> Continued | None:
        """Spares an ordinary request its query, where the store could hold no step that is more surely its own."""
        sender, history = self._sender, self._history
        newest = history.roles.rfind(Role.ASSISTANT)
        if newest < 0 or self._store.shared:
            return None
        steps = self._store.remembered(exact_key(sender, history.chain[newest + 1]))
        if not steps:
            keys = keys_at(sender, history, newest)
            steps = next(filter(None, map(self._store.remembered, (*keys.calls, *keys.sessions[:1]))), ())
        if len(steps) != 1 or steps[0].lineage.provisional is not None or steps[0].lineage.session != sender.session:
            return None
        match = await self._judged(steps[0], newest, by_call_id=False)
        if match is None or match.proof in (Proof.UNKNOWN, Proof.REPLIES) or match.adds_replies():
            return None
        return await self._with_window(match)

    async def in_store(self) -> Continued | None:
        """The latest echo that is proved wins, unless its step is doubtful or provisional. A tie ends the search."""
        echoes = self._echoes()
        async for echoed in echoes:
            if found := await self._continued_at(echoed):
                return await self._best_from_here(found, echoes)
            if self._has_met_a_tie:
                break
        return None

    async def before_compaction(self, summary: int) -> Continued | None:
        found = await self._store.find([session_key(self._sender, is_first) for is_first in (True, False)])
        step = compacted_step(chain.from_iterable(found.values()), summary)
        if step is None:
            return None
        outline = await self._store.outline_of(step)
        return await self._with_window(after_compaction(self._history, step, outline or Outline()))

    async def _best_from_here(self, found: list[Continued], earlier: AsyncIterator[_Echoed]) -> Continued:
        best, *rivals = found
        while self._is_provisional(best.match.step):
            if better := [one for one in rivals if beats_provisional(one.match.step, best.match.step)]:
                best = better[0]
            elif echoed := await anext(earlier, None):
                rivals = await self._continued_at(echoed)
            else:
                return best
        for _ in range(_REPLIES_BEHIND_A_DOUBTFUL_ECHO):
            if not is_doubtful(self._sender, best.match) or not (echoed := await anext(earlier, None)):
                break
            rivals = await self._continued_at(_without_older(echoed, best.match.step))
            best = next((one for one in rivals if beats_doubtful(one.match, best.match)), best)
        return best

    async def _echoes(self) -> AsyncIterator[_Echoed]:
        """The history's assistant messages, newest first."""
        positions = self._history.backwards(Role.ASSISTANT, len(self._history))
        for size in _BATCHES:
            batch = {at: keys_at(self._sender, self._history, at) for at in islice(positions, size)}
            if not batch:
                return
            steps = await self._store.find([key for keys in batch.values() for key in keys.all()])
            self.store_failed |= bool(self._store.failure)
            for position, keys in batch.items():
                yield _Echoed(position, keys, {key: steps.get(key, []) for key in keys.all()})

    async def _continued_at(self, echoed: _Echoed) -> list[Continued]:
        """The best provisional step, and then the best other one. They are weighed apart, or the two would tie."""
        continued = []
        for provisional in (True, False):
            steps = {
                key: [step for step in steps if self._is_provisional(step) is provisional]
                for key, steps in echoed.steps.items()
            }
            if not (proved := await self._proved(echoed._replace(steps=steps))):
                continue
            if (best := best_of(self._sender, proved)) is None:
                self._has_met_a_tie = True
                self.near_miss = self.near_miss or proved[0]
            elif one := await self._with_window(best):
                continued.append(one)
        return continued

    async def _proved(self, echoed: _Echoed) -> list[Match]:
        """Many conversations may have had a reply such as "Done.", so those are compared only if they must be."""
        position, keys, steps = echoed
        issuers = {step.id for key in keys.calls for step in steps[key]}
        judged: dict[int, Match | None] = {}
        proved: list[Match] = []
        telling = keys.exact, *keys.sessions, *keys.cookies, *keys.calls
        for group in (telling, (keys.history, keys.reply), keys.without_ids):
            for step in (step for key in group for step in steps[key]):
                if step.id not in judged:
                    judged[step.id] = await self._judged(step, position, step.id in issuers)
            proved = [match for match in judged.values() if match and match.proof is not Proof.UNKNOWN]
            if any(rule_of(match) < 4 for match in proved) and not self._sender.previous_step:
                break
        if not proved and self.near_miss is None:
            alike = [match for match in judged.values() if match and match.holds_half()]
            self.near_miss = max(alike, key=lambda match: match.diff.kept_count, default=None)
        return proved

    async def _judged(self, step: Step, position: int, by_call_id: bool) -> Match | None:
        """The step's match, with its proof. None if the step is not compared at all."""
        history = self._history
        if self._only_older_formats and step.lineage.has_outline:
            return None
        echo = history.echo_around(position, step.lineage.span)
        needs_diff = not is_exact(history, step, echo)
        if needs_diff and not self._diffs_left:
            return None
        self._diffs_left -= needs_diff
        outline = await self._store.outline_of(step)
        if outline is None:
            self.store_failed |= bool(self._store.failure)
            return await in_thread(match_without_outline, self._sender, history, step, echo, by_call_id)
        comparison = partial(compare, history, step, outline, echo)
        is_long = needs_diff and len(history) > _MOST_MESSAGES_ON_THE_LOOP
        match = await in_thread(comparison) if is_long else comparison()
        return match.proved_by(proof_of(self._sender, match))

    async def _with_window(self, match: Match) -> Continued | None:
        window = await self._store.window_after(match.step)
        self.store_failed |= bool(self._store.failure)
        return Continued(match, window) if window else None

    def _is_provisional(self, step: Step) -> bool:
        """While the store is still down, there is nothing better to look for."""
        return step.lineage.provisional is not None and not self.store_failed


def _without_older(echoed: _Echoed, best: Step) -> _Echoed:
    """An older step of the same conversation cannot be the better one, so it need not be compared."""
    steps = {
        key: [step for step in steps if step.conversation != best.conversation or step.id > best.id]
        for key, steps in echoed.steps.items()
    }
    return echoed._replace(steps=steps)
