"""Which step a request continues. The store finds candidates by keys; the rules here choose among them."""

import re
from collections.abc import Mapping, Sequence
from enum import StrEnum
from itertools import islice
from typing import NamedTuple

from transom.history.canonical import digest, extend, measure
from transom.history.history import History
from transom.history.items import Item, Role
from transom.history.lineage import Lineage
from transom.history.steps import Step

MAX_REPLIES_SEARCHED = 256
_UNGUESSABLE_ID = re.compile("[A-Za-z0-9]{16}")
_RECENT = 4
_MOST_IDS = 64


class Proof(StrEnum):
    RESPONSE_ID = "response id"
    CALL_ID = "call id"
    SESSION = "session"
    HISTORY = "history"
    NEW = "new"
    """The history has no reply yet."""
    UNKNOWN = "unknown"
    """It has replies, and no proof holds."""


class Sender(NamedTuple):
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
    proof: Proof
    echo: range
    exact: bool
    """The history up to the reply is as it was, message for message."""
    distinct: bool
    """No other person's conversation could have given this proof."""


def keys_at(sender: Sender, history: History, index: int) -> Keys:
    item = history[index]
    names = [item.id] if item.is_reference else [call.id for call in item.calls]
    return _keys(sender, history.chain[index + 1], history.digests[index], names)


def trace(sender: Sender, history: History, reply: Sequence[Item], parent: Lineage | None) -> tuple[Lineage, list[int]]:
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
        system=sender.system,
        head=history.head_digest,
        session=sender.session,
        first=first_digest(history),
        recent=_recent(history, len(history)),
        depth=parent.depth + 1 if parent else 1,
        delivered=delivered + (parent.delivered if parent else 0),
    )
    names = [name for item in reply if item.role == Role.ASSISTANT for name in (item.id, *(c.id for c in item.calls))]
    return lineage, _keys(sender, chain, last, names).all() if span else []


def first_digest(history: History) -> int:
    return history.digests[history.head] if history.head < len(history) else 0


def choose(sender: Sender, history: History, index: int, keys: Keys, found: Mapping[int, list[Step]]) -> Match | None:
    """The step that gave the assistant message at `index`, if one is proved to have."""
    proofs: dict[int, tuple[Step, Proof]] = {}
    for step in found.get(keys.history, ()):
        if step.id == sender.step:
            proofs[step.id] = step, Proof.RESPONSE_ID
        elif _is_long(step.lineage) or _same_setting(sender, step.lineage):
            proofs[step.id] = step, Proof.HISTORY
    if keys.session is not None:
        proofs.update((step.id, (step, Proof.SESSION)) for step in found.get(keys.session, ()))
    for key in keys.calls:
        if len(issuers := found.get(key, [])) == 1:
            proofs[issuers[0].id] = issuers[0], Proof.CALL_ID

    matches = []
    for step, proof in proofs.values():
        echo = history.echo_around(index, step.lineage.span)
        exact = history.chain[echo.stop] == step.lineage.history and echo.start == step.lineage.at
        matches.append(Match(step, proof, echo, exact, proof is not Proof.HISTORY or _is_long(step.lineage)))
    if len(matches) <= 1:
        return matches[0] if matches else None

    ranks = [_rank(sender, history, match) for match in matches]
    highest = max(ranks)
    best = [match for match, rank in zip(matches, ranks, strict=True) if rank == highest]
    newest = max(best, key=lambda match: match.step.id)
    return newest if all(_interchangeable(newest, match) for match in best) else None


def twin(keys: Keys, found: Mapping[int, list[Step]]) -> Lineage | None:
    """A step with this very history that proves nothing yet. Its replies count toward the length that will."""
    return max((step.lineage for step in found.get(keys.history, ())), key=lambda one: one.depth, default=None)


def _keys(sender: Sender, chain: int, last: int, names: list[str]) -> Keys:
    calls = set(filter(_UNGUESSABLE_ID.search, names))
    return Keys(
        digest(sender.tenant, chain),
        digest(sender.tenant, sender.session, last) if sender.session else None,
        tuple(digest(sender.tenant, call_id) for call_id in sorted(calls)[:_MOST_IDS]),
    )


def _is_long(lineage: Lineage) -> bool:
    return lineage.depth >= 3 and lineage.delivered >= 4000


def _same_setting(sender: Sender, lineage: Lineage) -> bool:
    other_session = sender.session and lineage.session and sender.session != lineage.session
    return lineage.system == sender.system and not other_session


def _recent(history: History, stop: int) -> tuple[int, ...]:
    return tuple(history.digests[index] >> 32 for index in islice(history.backwards(Role.ASSISTANT, stop), _RECENT))


def _rank(sender: Sender, history: History, match: Match) -> tuple[int, ...]:
    """Longer matching ancestry ranks higher."""
    lineage = match.step.lineage
    shared = sum(a == b for a, b in zip(lineage.recent, _recent(history, match.echo.start), strict=False))
    return (
        match.step.id == sender.step,
        match.proof is Proof.CALL_ID,
        match.exact,
        lineage.session == sender.session,
        shared,
        lineage.at == match.echo.start,
        lineage.depth if match.exact else 0,
        lineage.system == sender.system,
    )


def _interchangeable(a: Match, b: Match) -> bool:
    """Whether two steps are retries of one request, or at least hide the same things."""
    one, other = a.step, b.step
    if a.distinct and one.conversation == other.conversation and one.lineage.history == other.lineage.history:
        return True
    if a.proof is Proof.SESSION and one.lineage.history == other.lineage.history:
        return True
    return (one.link, one.window, one.turn) == (other.link, other.window, other.turn)
