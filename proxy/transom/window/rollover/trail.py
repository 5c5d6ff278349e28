"""What the user typed earlier, and the answers that they gave through a tool, as far as there is space."""

from typing import NamedTuple

from transom.history.clients import all_clients
from transom.history.kinds import Force, Kind, sentences, text_of
from transom.window.cutter import Cutter
from transom.window.rollover.kept import QUOTE_OVERHEAD, Kept, Quote
from transom.window.rollover.work import exchanges

# A message is short, middling or long by these bounds, in bytes.
_SIZES = (200, 600, 2400)
_RECENT = 2
_LEAST_CUT = 80
_MOST_MISSES = 20


class _Candidate(NamedTuple):
    """Sorted, the first is the last to be dropped."""

    rank: int
    size: int
    age: int
    at: int
    answer: str = ""


_CORRECTION, _RULE, _RECENT_REQUEST, _HINT, _PLAIN, _GUESSED = range(6)
_RANKS = {Force.CORRECTION: _CORRECTION, Force.RULE: _RULE, Force.HINT: _HINT, Force.NONE: _PLAIN}


class Trail:
    def __init__(self, cutter: Cutter, kept: Kept) -> None:
        self._cutter, self._kept = cutter, kept
        held, traits = {*kept.quotes, *kept.before, *kept.after}, kept.traits
        recent = [at for at in kept.typed if at not in kept.guessed and at != kept.current][-_RECENT:]
        candidates = [_Candidate(_HINT, 0, -at, at) for at in kept.demoted]
        for at in kept.typed:
            if at < kept.start and at not in held:
                size, rank = sum(traits[at].typed > bound for bound in _SIZES), _RANKS[traits[at].force]
                if at in kept.guessed and (size > 1 or rank > _RULE):
                    rank = _GUESSED
                elif size > 1 and rank <= _RULE:
                    # A paste has such words by chance.
                    rank = _HINT if size > 2 else _RULE
                candidates.append(_Candidate(min(rank, _RECENT_REQUEST) if at in recent else rank, size, -at, at))
        for call, asked, result, given in exchanges(cutter.history, traits, kept.start, all_clients().answer_tools):
            if given is not None and given not in held:
                candidates.append(_Candidate(_RULE, 1, -given, given, f"Asked in #{asked}: {call.arguments}\n{result}"))
        self._candidates = sorted(candidates)

    def quotes(self, for_rules: int, for_all: int) -> list[Quote]:
        """Rules and corrections may take `for_rules` tokens. The others get what those leave of `for_all`."""
        quotes, spent, misses = list[Quote](), 0, 0
        for candidate in self._candidates:
            left = (for_rules if candidate.rank <= _RULE else for_all) - spent - QUOTE_OVERHEAD
            if left > 0 and misses < _MOST_MISSES and (quote := self._quote(candidate, left)):
                quotes.append(quote)
                spent += QUOTE_OVERHEAD + self._cutter.meter.constant(quote.text)
            elif candidate.rank > _RULE:
                misses += 1
        return quotes

    def _quote(self, candidate: _Candidate, left: int) -> Quote | None:
        index, meter, item = candidate.at, self._cutter.meter, self._cutter.history[candidate.at]
        if candidate.answer:
            tag, text = "user_answer", candidate.answer
        elif index in self._kept.demoted:
            tag, text = "system_message", item.text
        else:
            tag, text = self._kept.tag_of(index), text_of(item, Kind.TYPED)
        # One long message must not crowd out the short ones.
        most = left if candidate.size == 0 else left // 2
        if len(text) <= most * 8 and meter.constant(text) <= most:
            return Quote(index, tag, text)
        if candidate.rank in (_CORRECTION, _RULE, _HINT) and tag == "user_message":
            excerpt = " […] ".join(["", *(one for force, one in sentences(text) if force >= Force.RULE), ""]).strip()
            if len(excerpt) > len("[…]") and meter.constant(excerpt) <= most:
                return Quote(index, tag, excerpt)
        if candidate.rank <= _RECENT_REQUEST and most >= _LEAST_CUT:
            return Quote(index, tag, meter.clip(text, most, index, self._cutter.reader))
        return None
