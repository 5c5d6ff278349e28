"""What the user typed earlier, and the answers that they gave through a tool, as far as there is space."""

from collections import Counter
from collections.abc import Iterator
from enum import IntEnum, auto
from typing import NamedTuple

from transom.history.clients import all_clients
from transom.history.items import Role
from transom.history.kinds import Kind, text_of
from transom.history.traits import kept_texts, without_kept
from transom.history.wording import Force, sentences
from transom.window.cutter import Cutter
from transom.window.rollover.kept import QUOTE_OVERHEAD, Kept, Quote
from transom.window.rollover.work import exchanges

_RECENT = 2
# A second thought is about a rule if it is one of this many messages after it.
_SOON_AFTER = 2
_LEAST_CUT = 80
_MOST_MISSES = 20
_MOST_CHARACTERS_IN_A_TOKEN = 8
_OMISSION = "[…]"


class _Rank(IntEnum):
    """The first is the last to be dropped."""

    CORRECTION = auto()
    RULE = auto()
    GUESSED_RULE = auto()
    LIKELY = auto()
    RECENT = auto()
    HINT = auto()
    PLAIN = auto()
    GUESSED = auto()


class _Length(IntEnum):
    """Each is the most bytes of a message of its class."""

    SHORT = 200
    MIDDLING = 600
    LONG = 2400
    PASTE = 2**63


class _Candidate(NamedTuple):
    """Sorted, the first is the last to be dropped."""

    rank: _Rank
    length: _Length
    age: int
    at: int
    answer: str = ""

    @property
    def may_be_rule(self) -> bool:
        """No list of words tells every rule, and a short message costs little."""
        return self.rank <= _Rank.LIKELY or (self.rank is _Rank.HINT and self.length is _Length.SHORT)


_RANKS = {
    Force.CORRECTION: _Rank.CORRECTION,
    Force.RULE: _Rank.RULE,
    Force.LIKELY: _Rank.LIKELY,
    Force.HINT: _Rank.HINT,
    Force.NONE: _Rank.PLAIN,
}


class Trail:
    def __init__(self, cutter: Cutter, kept: Kept) -> None:
        self._cutter, self._kept = cutter, kept
        self._excerpts: dict[int, str] = {}
        held = {*kept.quotes.keys() - kept.pinned, *kept.before, *kept.after}
        candidates = [*self._typed(), *self._answers()]
        candidates += (_Candidate(_Rank.HINT, _Length.SHORT, -at, at) for at in kept.demoted)
        self._candidates = sorted(one for one in candidates if one.at < kept.start and one.at not in held)

    def quotes(self, for_rules: int, for_all: int) -> list[Quote]:
        """Rules and corrections may take `for_rules` tokens. The others get what those leave of `for_all`."""
        quotes, has_all_rules = self._fill(for_rules, for_all, excerpts_first=False)
        return quotes if has_all_rules else self._fill(for_rules, for_all, excerpts_first=True)[0]

    def _typed(self) -> Iterator[_Candidate]:
        """Of messages that are the same, only the newest."""
        kept, traits = self._kept, self._kept.traits
        recent = [at for at in kept.typed if at not in kept.guessed and at != kept.current][-_RECENT:]
        newest, since_rule = dict[int, _Candidate](), _SOON_AFTER
        for at in kept.typed:
            force, length = self._force(at), next(bound for bound in _Length if traits[at].typed <= bound)
            if traits[at].second_thought and since_rule < _SOON_AFTER and length is _Length.SHORT:
                rank = _Rank.CORRECTION
            elif at in kept.guessed:
                rank = _Rank.GUESSED_RULE if force >= Force.RULE and length <= _Length.MIDDLING else _Rank.GUESSED
            elif length > _Length.MIDDLING:
                # A paste has such words by chance.
                rank = max(_RANKS[force], _Rank.HINT if length is _Length.PASTE else _Rank.RULE)
            else:
                rank = _RANKS[force]
            since_rule = 0 if force >= Force.LIKELY and at not in kept.guessed else since_rule + 1
            rank = min(rank, _Rank.RECENT) if at in recent else rank
            newest[traits[at].wording] = _Candidate(rank, length, -at, at)
        return iter(newest.values())

    def _force(self, at: int) -> Force:
        traits = self._kept.traits
        reply = self._cutter.history.roles.find(Role.ASSISTANT, at, min(at + 3, len(traits)))
        assented = reply > 0 and traits[reply].assents and traits[at].typed <= _Length.MIDDLING
        return max(traits[at].force, Force.LIKELY) if assented else traits[at].force

    def _answers(self) -> Iterator[_Candidate]:
        kept, tools = self._kept, all_clients().answer_tools
        for call, asked, result, given, _ in exchanges(self._cutter.history, kept.traits, kept.start, tools):
            if given is not None:
                text = f"Asked in #{self._cutter.history.id_of(asked)}: {call.arguments}\n{result}"
                yield _Candidate(_Rank.RULE, _Length.MIDDLING, -given, given, text)

    def _fill(self, for_rules: int, for_all: int, excerpts_first: bool) -> tuple[list[Quote], bool]:
        """The quotes, and whether every rule is among them."""
        quotes, spent, misses = list[Quote](), 0, Counter[_Rank]()
        for candidate in self._candidates:
            left = (for_rules if candidate.may_be_rule else for_all) - spent - QUOTE_OVERHEAD
            worth_trying = left > 0 and misses[candidate.rank] < _MOST_MISSES
            if worth_trying and (quote := self._quote(candidate, left, excerpts_first)):
                quotes.append(quote)
                spent += QUOTE_OVERHEAD + self._cutter.meter.constant(quote.text)
            else:
                misses[candidate.rank] += 1
        return quotes, all(rank > _Rank.LIKELY for rank in misses)

    def _quote(self, candidate: _Candidate, left: int, excerpts_first: bool) -> Quote | None:
        index, meter, item = candidate.at, self._cutter.meter, self._cutter.history[candidate.at]
        if candidate.answer:
            tag, text = "user_answer", candidate.answer
        elif index in self._kept.demoted:
            tag, text = "system_message", item.text
        else:
            tag, text = self._kept.tag_of(index), text_of(item, Kind.TYPED)
        is_short = candidate.length is _Length.SHORT
        # One long message must not crowd out the short ones.
        most = left if is_short else left // 2
        forms = [text]
        if tag.endswith("_message") and candidate.rank <= _Rank.HINT and (excerpt := self._excerpt(index, text)):
            forms = [excerpt] if excerpts_first and not is_short and candidate.rank <= _Rank.LIKELY else [text, excerpt]
        for form in forms:
            if len(form) <= most * _MOST_CHARACTERS_IN_A_TOKEN and meter.constant(form) <= most:
                return Quote(index, tag, form)
        if candidate.rank <= _Rank.RECENT and most >= _LEAST_CUT:
            return Quote(index, tag, meter.clip(text, most, self._cutter.history.id_of(index), self._cutter.reader))
        return None

    def _excerpt(self, index: int, text: str) -> str:
        """Only the text in `<keep>` tags, and the sentences that read like rules."""
        if index not in self._excerpts:
            rules = kept_texts(text) + [one.text for one in sentences(without_kept(text)) if one.force >= Force.LIKELY]
            self._excerpts[index] = f" {_OMISSION} ".join(["", *rules, ""]).strip() if rules else ""
        return self._excerpts[index]
