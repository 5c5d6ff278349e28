"""What the user typed earlier, and the answers that they gave through a tool, as far as there is space.

Long messages are shortened or left out first, and then the oldest. So no short message is missing after one that is
kept, and a request is never shown without its withdrawal. Explicit rules are the one exception: they stay longer, each
with the messages that are most likely to have changed it.
"""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from transom.history.clients import all_clients
from transom.history.wording import force_of, outer_sentences, pins, topic_of
from transom.window.counting import level
from transom.window.cutter import Cutter
from transom.window.rollover.kept import Kept
from transom.window.rollover.quotes import SHORT_BYTES, Quote, fitted, size_of, typed_in
from transom.window.rollover.work import exchanges

# A long message is not shortened to less than about the size of a short one.
_LEAST_SHORTENED = 170
_MOST_RULES = 200
_MENTIONS_OF_A_RULE = 2

_Chosen = dict[int, list[Quote]]
"""The quotes of each message, by its position."""


class _Rule(NamedTuple):
    company: set[int]
    """Its own message, the next typed one, and some of those that share its rarest words."""
    rarest_words: list[int]


class Trail:
    def __init__(self, cutter: Cutter, kept: Kept) -> None:
        self._cutter = cutter
        self._kept = kept
        self._typed = self._without_repeats()
        self._untyped = self._answers() | self._system_messages()
        self._held = set(filter(kept.has_typed, (*kept.quotes, *kept.before, *kept.after)))
        """The window has what was typed in these anyway."""
        self._offered = set(self._typed).difference(self._held).union(self._untyped)
        self._rules = self._explicit_rules()
        self._rarest_words = {word for rule in self._rules for word in rule.rarest_words}
        self._briefs: _Chosen = {}
        self._chosen: dict[tuple[int, int], list[Quote]] = {}

    def quotes(self, for_rules: int, for_all: int) -> list[Quote]:
        """Explicit rules may take `for_rules` tokens. The others get what those leave of `for_all`."""
        if (for_rules, for_all) not in self._chosen:
            self._chosen[for_rules, for_all] = self._choose(for_rules, for_all)
        return self._chosen[for_rules, for_all]

    def _choose(self, for_rules: int, for_all: int) -> list[Quote]:
        chosen: _Chosen = {}
        left = for_all - self._add_rules(chosen, for_rules)
        long: list[int] = []
        for at in sorted(self._offered, reverse=True):
            if not self._is_short(at):
                long.append(at)
            elif at not in chosen:
                whole = self._whole(at)
                size = self._size(whole)
                if size > left:
                    break
                chosen[at] = whole
                left -= size
        self._add_long(chosen, long, left)
        return [quote for quotes in chosen.values() for quote in quotes]

    def newest_missing(self, quotes: Iterable[Quote]) -> int | None:
        """The newest of the user's messages of which these quotes have nothing."""
        return max(self._offered - {quote.at for quote in quotes} - {*self._kept.demoted}, default=None)

    def _add_rules(self, chosen: _Chosen, allowance: int) -> int:
        """Adds each rule with all of its company, or not at all. Returns the tokens that they take."""
        spent = 0
        for rule in self._rules if allowance > 0 else ():
            new = {at: self._brief(at) for at in rule.company if at in self._offered and at not in chosen}
            size = sum(map(self._size, new.values()))
            if spent + size <= allowance:
                chosen |= new
                spent += size
        return spent

    def _add_long(self, chosen: _Chosen, newest_first: list[int], allowance: int) -> None:
        """Adds as many as have space, and shortens the longest of them."""
        sizes: dict[int, int] = {}
        left = allowance
        for at in newest_first if allowance > 0 else ():
            size = self._size(self._whole(at))
            left -= min(size, _LEAST_SHORTENED)
            if left < 0:
                break
            sizes[at] = size
        most = level(list(sizes.values()), allowance)
        for at, size in sizes.items():
            if size <= most:
                chosen[at] = self._whole(at)
            elif at not in chosen:
                chosen[at] = fitted(self._whole(at), self._cutter, most)

    def _without_repeats(self) -> list[int]:
        """The typed messages before the tail. Of a run of equal ones, such as a program's nudges, only the last."""
        kept = self._kept
        typed = [at for at in kept.typed if at < kept.start]
        changing = [at for at, after in pairwise(typed) if kept.traits[at].wording != kept.traits[after].wording]
        return [*changing, *typed[-1:]]

    def _answers(self) -> _Chosen:
        history, kept = self._cutter.history, self._kept
        answers: _Chosen = {}
        for call, asked, result, at, _ in exchanges(history, kept.survey, kept.start, all_clients().answer_tools):
            if at is not None and at < kept.start and at not in (*kept.before, *kept.after):
                text = f"Asked in #{history.id_of(asked)}: {call.arguments}\n{result}"
                answers.setdefault(at, []).insert(0, Quote(at, "user_answer", text))
        return answers

    def _system_messages(self) -> _Chosen:
        return {at: [Quote(at, "system_message", self._cutter.history[at].text)] for at in self._kept.demoted}

    def _explicit_rules(self) -> list[_Rule]:
        """The last of them is the first to be dropped."""
        traits, typed = self._kept.traits, self._typed
        newest_of_each = {traits[at].wording: at for at in typed if traits[at].force}.values()
        rules = sorted(newest_of_each, key=lambda at: (traits[at].force, at), reverse=True)[:_MOST_RULES]
        mentions: dict[int, list[int]] = {word: [] for at in rules for word in traits[at].rule_topic}
        for at in typed if rules else ():
            for word in mentions.keys() & traits[at].topic:
                mentions[word].append(at)
        following = dict(pairwise(typed))
        return [self._rule(at, following.get(at, at), mentions) for at in rules]

    def _rule(self, rule: int, next_typed: int, mentions: dict[int, list[int]]) -> _Rule:
        """Only a word that a later message repeats can lead to the rule's withdrawal."""
        repeated = [word for word in self._kept.traits[rule].rule_topic if max(mentions[word][-1:], default=0) > rule]
        fewest = min((len(mentions[word]) for word in repeated), default=0)
        rarest = [word for word in repeated if len(mentions[word]) == fewest]
        later = sorted({at for word in rarest for at in mentions[word][bisect_right(mentions[word], rule) :]})
        # Once a rule is lifted, requests that it would have forbidden follow, so the first mention counts too.
        return _Rule({rule, next_typed, *later[:1], *later[-_MENTIONS_OF_A_RULE:]}, rarest)

    def _is_short(self, at: int) -> bool:
        size = self._kept.traits[at].typed
        for quote in self._untyped.get(at, ()):
            size += len(quote.text.encode())
        return size <= SHORT_BYTES

    def _whole(self, at: int) -> list[Quote]:
        untyped = self._untyped.get(at, [])
        size = self._kept.traits[at].typed
        if not size or at in self._held:
            return untyped
        return untyped + self._cutter.history.derived(typed_in, at, size)

    def _brief(self, at: int) -> list[Quote]:
        """A short message whole, and of a long one what bears on a rule."""
        if at not in self._briefs:
            quotes = self._whole(at)
            if not self._is_short(at):
                quotes = fitted([self._on_rules(quote) for quote in quotes], self._cutter, 2 * _LEAST_SHORTENED)
            self._briefs[at] = quotes
        return self._briefs[at]

    def _on_rules(self, quote: Quote) -> Quote:
        texts = {span: quote.text[slice(*span)] for span in outer_sentences(quote.text)}
        spans = [span for span, text in texts.items() if force_of(text) or topic_of(text) & self._rarest_words]
        return quote.excerpt([*spans, *pins(quote.text)])

    def _size(self, quotes: list[Quote]) -> int:
        return size_of(quotes, self._cutter.meter)
