"""Which step a request continues. The store finds candidates by keys; the rules here choose among them."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from transom.conversation.canonical import digest, extend, measure
from transom.conversation.history import History
from transom.conversation.items import Item, Role
from transom.conversation.steps import Lineage, Step

MAX_REPLIES_SEARCHED = 256
_UNGUESSABLE_ID = re.compile("[A-Za-z0-9]{16}")
_RECENT = 4
_MOST_IDS = 64


class Claimant(NamedTuple):
    """Who is asking, as digests. `session` is 0 without a session header."""

    tenant: int
    session: int
    system: int
    step: int = 0
    """The step that a `previous_response_id` names."""


class Keys(NamedTuple):
    history: int
    session: int | None
    calls: tuple[int, ...]

    def all(self) -> list[int]:
        return [self.history, *self.calls] if self.session is None else [self.history, self.session, *self.calls]


class Match(NamedTuple):
    step: Step
    proof: str
    echo: range
    exact: bool
    """The history up to the reply is as it was, message for message."""
    distinct: bool
    """No other person's conversation could have given this proof."""


def keys_at(who: Claimant, history: History, index: int) -> Keys:
    item = history[index]
    names = [item.id] if item.is_reference else [call.id for call in item.calls]
    return _keys(who, history.chain[index + 1], history.digests[index], names)


def trace(who: Claimant, history: History, reply: Sequence[Item], parent: Lineage | None) -> tuple[Lineage, list[int]]:
    """The lineage of a new step, and the keys under which it is found."""
    chain, echo, last, span, delivered = history.chain[-1], 0, 0, 0, 0
    for item in reply:
        if item.role == Role.ASSISTANT:
            last = measure(item)[0]
            chain, echo, span = extend(chain, last), extend(echo, last), span + 1
            delivered += len(item.text) + sum(len(call.arguments) for call in item.calls)
    lineage = Lineage(
        at=len(history),
        span=span,
        echo=echo,
        history=chain,
        system=who.system,
        head=history.head_digest,
        session=who.session,
        first=first_digest(history),
        recent=_recent(history, len(history)),
        depth=parent.depth + 1 if parent else 1,
        delivered=delivered + (parent.delivered if parent else 0),
    )
    names = [name for item in reply if item.role == Role.ASSISTANT for name in (item.id, *(c.id for c in item.calls))]
    return lineage, _keys(who, chain, last, names).all() if span else []


def first_digest(history: History) -> int:
    return history.digests[history.head] if history.head < len(history) else 0


def choose(who: Claimant, history: History, index: int, keys: Keys, found: Mapping[int, list[Step]]) -> Match | None:
    """The step that gave the assistant message at `index`, if one is proved to have."""
    proofs: dict[int, tuple[Step, str]] = {}
    for step in found.get(keys.history, ()):
        if step.id == who.step:
            proofs[step.id] = step, "response id"
        elif _is_long(step.lineage) or _same_setting(who, step.lineage):
            proofs[step.id] = step, "history"
    if keys.session is not None:
        proofs.update((step.id, (step, "session")) for step in found.get(keys.session, ()))
    for key in keys.calls:
        if len(issuers := found.get(key, [])) == 1:
            proofs[issuers[0].id] = issuers[0], "call id"

    matches = []
    for step, proof in proofs.values():
        echo = history.echo_around(index, step.lineage.span)
        exact = history.chain[echo.stop] == step.lineage.history and echo.start == step.lineage.at
        matches.append(Match(step, proof, echo, exact, proof != "history" or _is_long(step.lineage)))
    if len(matches) <= 1:
        return matches[0] if matches else None

    ranks = [_rank(who, history, match) for match in matches]
    highest = max(ranks)
    best = [match for match, rank in zip(matches, ranks, strict=True) if rank == highest]
    newest = max(best, key=lambda match: match.step.id)
    return newest if all(_interchangeable(newest, match) for match in best) else None


def forerunner(keys: Keys, found: Mapping[int, list[Step]]) -> Lineage | None:
    """A step with this very history that proves nothing yet. Its replies count toward the length that will."""
    return max((step.lineage for step in found.get(keys.history, ())), key=lambda one: one.depth, default=None)


def _keys(who: Claimant, chain: int, last: int, names: list[str]) -> Keys:
    calls = set(filter(_UNGUESSABLE_ID.search, names))
    return Keys(
        digest(who.tenant, chain),
        digest(who.tenant, who.session, last) if who.session else None,
        tuple(digest(who.tenant, call_id) for call_id in sorted(calls)[:_MOST_IDS]),
    )


def _is_long(lineage: Lineage) -> bool:
    return lineage.depth >= 3 and lineage.delivered >= 4000


def _same_setting(who: Claimant, lineage: Lineage) -> bool:
    other_session = who.session and lineage.session and who.session != lineage.session
    return lineage.system == who.system and not other_session


def _recent(history: History, stop: int) -> tuple[int, ...]:
    return tuple(history.digests[index] >> 32 for index in islice(history.backwards(Role.ASSISTANT, stop), _RECENT))


def _rank(who: Claimant, history: History, match: Match) -> tuple[int, ...]:
    """Longer matching ancestry ranks higher."""
    lineage = match.step.lineage
    shared = sum(a == b for a, b in zip(lineage.recent, _recent(history, match.echo.start), strict=False))
    return (
        match.step.id == who.step,
        match.proof == "call id",
        match.exact,
        lineage.session == who.session,
        shared,
        lineage.at == match.echo.start,
        lineage.depth if match.exact else 0,
        lineage.system == who.system,
    )


def _interchangeable(a: Match, b: Match) -> bool:
    """Whether two steps are retries of one request, or at least hide the same things."""
    one, other = a.step, b.step
    if a.distinct and one.conversation == other.conversation and one.lineage.history == other.lineage.history:
        return True
    if a.proof == "session" and one.lineage.history == other.lineage.history:
        return True
    return (one.link, one.window, one.turn) == (other.link, other.window, other.turn)
