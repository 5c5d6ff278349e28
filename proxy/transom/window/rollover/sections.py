"""The table of sections: how a fresh window's space is shared among all that it holds by choice."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple


class Section(Enum):
    HANDOFF = auto()
    TEXT_BEFORE_REQUEST = auto()
    """What the assistant wrote before a short newest request, since "do 2 and 3" means nothing alone."""
    RULES = auto()
    """The explicit rules in the trail, with the messages that may have changed them."""
    TRAIL = auto()
    WORKING_STATE = auto()
    NOTES = auto()
    LEDGER = auto()
    LAST_REPLY = auto()
    """What the tail's last reply needs to stand uncut."""
    EARLIER_HANDOFF = auto()
    """It stays beside a handoff that has lost most of its names and numbers."""
    EARLIER_EXCHANGES = auto()


class Share(NamedTuple):
    """In percent of the room. Every section gets its `first` share before any gets more, up to its `most`."""

    first: int
    most: int


SHARES = {
    Section.HANDOFF: Share(20, 33),
    Section.TEXT_BEFORE_REQUEST: Share(15, 15),
    Section.RULES: Share(6, 20),
    Section.TRAIL: Share(2, 10),
    Section.WORKING_STATE: Share(3, 50),
    Section.NOTES: Share(2, 10),
    Section.LEDGER: Share(2, 3),
    Section.LAST_REPLY: Share(5, 50),
    Section.EARLIER_HANDOFF: Share(0, 33),
    Section.EARLIER_EXCHANGES: Share(0, 15),
}

FREE = 50
"""The percentage of the room that a fresh window leaves free, which is what prevents a rollover loop."""
LEAST_FREE = 25
"""What it leaves where the model's window allows no more. A rollover that frees less than this is not worth making."""
LEAST_OPTIONAL = 20
"""What the sections get together, however much must be kept, as long as the model's window has the space."""
SCANT_OPTIONAL = 8
"""What they get where it has not."""
CUT_INPUT = 33
"""What input that no window can hold is cut to."""
LEAST_REPLY = 8
"""What the tail's last reply always keeps."""
MOST_SINCE = 30
"""What the exchanges since a handoff may take, all of which stay in the tail."""
LATER_SYSTEM_MESSAGES = 25
"""What system messages in mid-history may take before the oldest join the trail."""
PINS = 25
"""What the text that users have put in `<keep>` tags may take."""
EDITED_MESSAGES = 10
"""What messages that were edited after the handoff take, on top of the sections."""
MOST_TRAIL_TOKENS = 20_000
# In a very small window, a percentage of the room would not hold one line.
_LEAST_SHARE_TOKENS = 100


def percent(room: int, share: int) -> int:
    return room * share // 100


def most_for(section: Section, room: int) -> int:
    return _tokens(room, SHARES[section].most)


def _tokens(room: int, share: int) -> int:
    return max(percent(room, share), _LEAST_SHARE_TOKENS)


def share_out(wanted: Mapping[Section, int], space: int, room: int) -> dict[Section, int]:
    """The tokens that each section gets, in the table's order."""
    given = dict.fromkeys(SHARES, 0)
    firsts = {section: share.first and _tokens(room, share.first) for section, share in SHARES.items()}
    for bounds in (firsts, wanted):
        for section in SHARES:
            target = min(wanted.get(section, 0), bounds.get(section, 0))
            more = max(0, min(target - given[section], space))
            given[section], space = given[section] + more, space - more
    return given
