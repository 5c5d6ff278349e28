"""Decoding what the store holds. A step of format 1 or 2 is brought into today's form here, and nowhere else."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from transom.history.lineage import Lineage, Past
from transom.history.outline import Piece
from transom.history.steps import PreparedHandoff, Step

T = TypeVar("T")
log = logging.getLogger("transom")

_steps = msgspec.msgpack.Decoder(Step)
_handoffs = msgspec.msgpack.Decoder(PreparedHandoff)
_pieces = msgspec.msgpack.Decoder(list[Piece])
# These were the fields of a lineage, in their order. Format 1 ended at `delivered`.
_OLDER_LINEAGE = """
    at span reply_digest history_digest system head session first recent depth delivered
    tenant first_user length listed origin origin_at trimmed provisional
"""


def read_step(data: bytes) -> Step | None:
    return _unless_damaged(_step, data)


def read_handoff(data: bytes) -> PreparedHandoff | None:
    return _unless_damaged(_handoffs.decode, data)


def read_pieces(data: bytes) -> list[Piece] | None:
    return _unless_damaged(_pieces.decode, data)


def _unless_damaged(decode: Callable[[bytes], T], data: bytes) -> T | None:
    """One damaged record costs its own conversation, and no other."""
    try:
        return decode(data)
    except (ValueError, TypeError, LookupError):
        log.error("A record in the store is damaged, and is left out.")
        return None


def _step(data: bytes) -> Step:
    try:
        return _steps.decode(data)
    except msgspec.ValidationError:
        return msgspec.convert(_upgraded(msgspec.msgpack.decode(data)), Step)


def _upgraded(step: dict[str, Any]) -> dict[str, Any]:
    old = dict(zip(_OLDER_LINEAGE.split(), step["lineage"], strict=False))
    trimmed = old.get("trimmed", False)
    past = Past(old["at"], first_new_id=old["at"], altered=trimmed, missing_user_digest=int(trimmed), trimmed=trimmed)
    kept = ("at", "span", "reply_digest", "history_digest", "system", "head", "session", "depth")
    step["line"] = Lineage(
        **{name: old[name] for name in kept},
        tenant=old.get("tenant", 0),
        past=past,
        provisional=old.get("provisional"),
        has_outline=False,
    )
    opening = step.get("window", {}).get("opening")
    if opening and len(opening["allowances"]) == 6:
        # Format 1 stored the tokens of six sections, of which the fifth had a sixth of the room.
        sixth = opening["allowances"][4]
        opening["allowances"] = [6 * sixth, 2 * sixth, 3 * sixth]
        opening["record"] = ""
    return step
