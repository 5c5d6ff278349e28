"""Taking out of a reply the tagged texts of Transom's that the model has copied into it.

A tag alone proves nothing, as a reply may talk about it. A copy is a tag that goes on with the words that Transom puts
in it, in a request whose client has not sent those words itself. It ends at its closing tag or, without one, where the
reply stops repeating Transom. The result does not depend on how a stream was cut into pieces.

The text of a handoff is the model's own, so only the tags around it are taken out.
"""

import re
from collections.abc import Iterator
from functools import cached_property

from transom.window.prompts import prompts
from transom.window.view import Answer, Edit, Say, View
from transom.wire.request import Request

_NAMES = (
    *(f"context_{name}" for name in ("guidance", "window", "reminder", "fallback", "rollout", "opening")),
    "handoff_request",
)
_TAGS = (*(f"<{name}>" for name in _NAMES), '<handoff window="0">', "</handoff>")
_NAMED = f"<({'|'.join(_NAMES)})>"
_TAG = re.compile(rf'{_NAMED}|<handoff window="\d{{1,9}}">|</handoff>')
_NUMBER = re.compile(r"\d{1,9}")
_TAGGED = re.compile(rf"{_NAMED}\n(.*?)\n</\1>", re.DOTALL)
_WORD = re.compile(r"<?[^\s<]+|<")
# Counts and ids differ from one text to the next, and a model miscopies them.
_FIGURE = re.compile(r"\d|\{n_")
_TELLING_WORDS = 3
_SHORTEST_STUB = len("<context_")
# A stream waits for this many characters to see whether a copy that has strayed from its source is still closed.
_MOST_STRAYED = 1000


class Copies:
    """What the model can copy in one round."""

    def __init__(self, request: Request, view: View) -> None:
        self.found = False
        self._body, self._view = request.parsed.body, view
        self._sources: dict[str, list[list[str]]] = {}

    @staticmethod
    def of(request: Request, view: View) -> "Copies | None":
        """None where no reply may be changed: Transom has added no text, or the reply must fit a schema."""
        added = view.preamble or any(_added_texts(view))
        return Copies(request, view) if added and not request.params.structured else None

    def without(self, text: str) -> str:
        return Sieve(self).feed(text, ended=True)

    def sources(self, name: str) -> list[list[str]]:
        """The words of each of Transom's texts with this tag, but for those that the client has sent too."""
        if name not in self._sources:
            texts = {text for tag, text in self._texts if tag == name}
            if self.is_named_by_client(name):
                texts = {text for text in texts if _plain_start(text) not in self._body}
            self._sources[name] = [list(map(_blind, _WORD.findall(text))) for text in texts if text.strip()]
        return self._sources[name]

    def is_named_by_client(self, name: str) -> bool:
        return name.encode() in self._body

    @cached_property
    def _texts(self) -> list[tuple[str, str]]:
        """The usual texts count too: a handoff may quote one from an earlier window."""
        usual, view = prompts(), self._view
        return [
            ("context_recall", usual.recalled),
            ("context_reminder", usual.reminder),
            ("context_fallback", usual.fallback),
            ("context_rollout", usual.rollout),
            ("handoff_request", usual.handoff_request),
            *(found for text in (view.preamble, *_added_texts(view)) for found in _TAGGED.findall(text)),
        ]


class Sieve:
    """One text of a reply, fed in pieces. It holds back only what may still turn out to be a copy."""

    def __init__(self, copies: Copies) -> None:
        self.idle = True
        """A piece with no `<` in it would pass unchanged."""
        self.passed = "\n"
        """The newest piece that was let through."""
        self._copies = copies
        self._held = self._inside = ""
        self._repeated = 0
        self._trims = False

    def feed(self, text: str, ended: bool = False) -> str:
        if self.idle and "<" not in text:
            self.passed = text or self.passed
            return text
        self._held += text
        kept: list[str] = []
        while self._leave_copy(ended) if self._inside else self._find_copy(kept, ended):
            pass
        self.idle = not (self._held or self._inside or self._trims)
        return "".join(kept)

    def _find_copy(self, kept: list[str], ended: bool) -> bool:
        """Returns whether there is more to do."""
        if self._trims:
            self._held = self._held.lstrip()
            self._trims = not self._held
        tag = _TAG.search(self._held)
        if tag is None:
            stub = self._held[max(0, self._held.rfind("<")) :]
            stub = stub if any(whole.startswith(_NUMBER.sub("0", stub)) for whole in _TAGS) else ""
            self._pass(kept, len(self._held) - len(stub))
            if ended and len(stub) >= _SHORTEST_STUB and self._is_bare(stub[1:]):
                self._held, self._copies.found = "", True
            self._pass(kept, len(self._held) if ended else 0)
            return False
        self._pass(kept, tag.start())
        rest = self._held[len(tag[0]) :]
        if tag[1] is None:
            if self._copies.is_named_by_client("handoff window"):
                self._pass(kept, len(tag[0]))
            else:
                self._held, self._trims, self._copies.found = rest, self.passed[-1].isspace(), True
            return True
        words, _, may_go_on = _repeat(self._copies.sources(tag[1]), rest, ended)
        if words < _TELLING_WORDS and may_go_on and not ended:
            return False
        if words >= _TELLING_WORDS or (may_go_on and self._is_bare(tag[1])):
            self._held, self._inside, self._repeated, self._copies.found = rest, tag[1], 0, True
        else:
            self._pass(kept, len(tag[0]))
        return True

    def _leave_copy(self, ended: bool) -> bool:
        held, closing = self._held, f"</{self._inside}>"
        at = held.find(closing)
        if at < 0 and not ended and len(held) <= self._repeated + _MOST_STRAYED + len(closing):
            return False
        self._repeated = _repeat(self._copies.sources(self._inside), held, ended)[1]
        if 0 <= at <= self._repeated + _MOST_STRAYED:
            self._held = held[at + len(closing) :]
        elif ended or len(held) > self._repeated + _MOST_STRAYED + len(closing):
            rest = held[self._repeated :]
            self._held = "" if closing.startswith(rest.strip()) and ended else rest
        else:
            return False
        self._inside, self._trims = "", self.passed[-1].isspace()
        return True

    def _is_bare(self, name: str) -> bool:
        """A reply that is cut off in a copy's first words leaves little but a tag at the start of a line."""
        return self.passed.endswith("\n") and not self._copies.is_named_by_client(name)

    def _pass(self, kept: list[str], length: int) -> None:
        if length:
            self.passed, self._held = self._held[:length], self._held[length:]
            kept.append(self.passed)


def _added_texts(view: View) -> Iterator[str]:
    for part in view.parts:
        if isinstance(part, Say):
            yield part.text
        elif isinstance(part, Edit | Answer):
            yield part.suffix


def _blind(word: str) -> str:
    return "0" if _FIGURE.search(word) else word


def _plain_start(text: str) -> bytes:
    """Some of its first words that read the same in any JSON."""
    return max(re.findall(rb"[A-Za-z ]+", text[:40].encode()), key=len, default=b"").strip()


def _repeat(sources: list[list[str]], text: str, ended: bool) -> tuple[int, int, bool]:
    """How many words of a source `text` begins with, where they end, and whether it has yet to stray."""
    count = end = 0
    for found in _WORD.finditer(text):
        word = _blind(found[0])
        if found.end() == len(text):
            begun = any(source[count].startswith(word) for source in sources if count < len(source))
            if not ended:
                return count, end, bool(sources) and len(found[0]) < _MOST_STRAYED
            return (count + 1, found.end(), True) if begun else (count, end, False)
        sources = [source for source in sources if source[count : count + 1] == [word]]
        if not sources:
            return count, end, False
        count, end = count + 1, found.end()
    return count, end, bool(sources)
