"""Taking back: hidden text stops repeating what the client has edited out or deleted.

For each rare word of a handoff, a note or a hidden round, a `Source` names one message of the client's that holds it.
Once no message holds the word, the sentences and rounds that have it are dropped.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Set
from itertools import accumulate

from msgspec.structs import replace

from transom.history.history import History
from transom.history.items import Role
from transom.history.steps import Round, Source, Turn, Window

_SYSTEM = -1
_MESSAGES_AT_ONCE = 200
_LONGEST_WORD = 64
_LONGEST_PLACEHOLDER = 200
# A client that compacts puts this many messages, at most, in place of those that it drops.
_SUMMARY_MESSAGES = 2
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# Accents, and the vowel signs of Hebrew, Arabic and the Indian scripts, are not `\w`.
_LETTER = rf"(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u05b0-\u05bd\u064b-\u065f\u0900-\u0963\u0966-\u0dff])"
_RUN = re.compile(f"{_LETTER}++")
_GROUPED_DIGITS = re.compile(r"[0-9](?<![0-9]{2})[0-9]*+(?:[ -][0-9]++)++")
_JOINED = re.compile(rf"(?<!{_LETTER})(?=({_RUN.pattern}[-_./:@]{_RUN.pattern}))")
_PAIR = re.compile(f"(?=([{_UNSPACED}]{{2}}))")
_SENTENCE = re.compile(r"(?:[^.!?;\n。！？；।]|[.!?;](?=\S))*[.!?;。！？；।]* *\n?")
_ESCAPE = re.compile(r"\\+(?:u([\da-fA-F]{4})|[nrt])")
_SAVED = "cleared|omitted|pruned|compacted|truncated|elided|trimmed"
# People also write "removed" and "masked" in place of a secret, so those count only if said of the whole result.
_BLANK = re.compile(
    rf"\A\W*(?:{_SAVED})\W*\Z|\b(?:result|output|content|observation)s?\b[\w ]{{0,30}}(?:{_SAVED}|removed|masked)",
    re.I,
)
_SHORTENED = re.compile(rf"\A\W*\Z|{_SAVED}", re.I)
_WITHHELD = re.compile(r"\*{3}|█|secre|sensitiv|redact|secur|priva|confiden|credential|password|\b(?:key|pii)\b", re.I)
_COMMON = """
    about after again all also and any are back been before being both but can could did does doing done each every
    few first for from get got had has have her here him his how into its just last let like made make many may more
    most much must need new next not now off once one only other our out over own said same see she should since some
    still such than that the their them then there these they this those through too two under until use used user
    very want was way well were what when where which while who why will with would yet you your asked wants says
    because assistant tool
"""


def words_of(*texts: str) -> set[str]:
    """Words, pairs of them that punctuation joins, as in a key or an address, and pairs of unspaced characters."""
    text = _searchable("\n".join(texts))
    words = {word for word in (*_RUN.findall(text), *_JOINED.findall(text)) if len(word) > 2}
    return {word[:_LONGEST_WORD] for word in words.difference(_COMMON.split())}.union(_PAIR.findall(text))


def round_texts(hidden: Round) -> list[str]:
    """Its messages are JSON in its API's form, which is read here only as text."""
    unescaped = (_ESCAPE.sub(lambda m: chr(int(m[1], 16)) if m[1] else " ", raw.decode()) for raw in hidden.messages)
    return [*unescaped, *filter(None, hidden.results)]


def hidden_texts(window: Window) -> list[str]:
    rounds = (one for turn in window.turns for one in (*turn.rounds, turn.reply) if one)
    handoffs = (handoff.text for handoff in (*window.earlier_handoffs, window.handoff) if handoff)
    return [*handoffs, *window.notes, *window.notes.values(), *(text for one in rounds for text in round_texts(one))]


def find_sources(history: History, system: str, words: Set[str], start: int = 0) -> tuple[Source, ...]:
    """The oldest message that holds each word: clients rewrite their newest messages most."""
    left, found = set(words), dict[int, list[str]]()
    batches = (
        range(at, min(at + _MESSAGES_AT_ONCE, len(history)))
        for at in range(max(start, history.head), len(history), _MESSAGES_AT_ONCE)
    )
    for batch in (range(_SYSTEM, 0), *batches):
        if not left:
            break
        texts = [_searchable(_text(history, system, index)) for index in batch]
        ends, joined = list(accumulate(len(text) + 1 for text in texts)), "\n".join(texts)
        for word in sorted(left):
            if (place := _place(joined, word)) >= 0:
                found.setdefault(batch[bisect_right(ends, place)], []).append(word)
                left.remove(word)
    return tuple(source for at, held in sorted(found.items()) for source in _sources(history, at, held))


def with_reply_sources(window: Window, turn: Turn, history: History, system: str, reply: int) -> Window:
    """What a turn wrote down may repeat its own reply, which was no part of the history yet."""
    words = words_of(*(note.text for note in turn.notes), turn.handoff.text if turn.handoff else "")
    words = words.difference(*(source.words.split() for source in window.sources))
    found = find_sources(history, system, words, reply)
    return replace(window, sources=(*window.sources, *found)) if found else window


def follow_sources(
    sources: Iterable[Source], history: History, system: str, shift: int, system_changed: bool
) -> tuple[tuple[Source, ...], set[str]]:
    """The sources as they stand in this history, and the words that the client has taken back.

    `shift` is how far the reply that was the newest when they were last followed has moved since.
    """
    kept, lost, excused, front = list[Source](), set[str](), set[str](), _front(history)
    places: dict[int, int] = {}
    for source in sources:
        if source.at == _SYSTEM and system_changed:
            lost.update(source.words.split())
        elif source.at == _SYSTEM:
            kept.append(source)
        elif source.at < len(history) and history.digests[source.at] == source.digest:
            kept.append(source if source.front == front else replace(source, front=front))
        elif source.digest in (places := places or {digest: at for at, digest in enumerate(history.digests)}):
            kept.append(replace(source, at=places[source.digest], front=front))
        elif _saves_space(source, history, shift):
            excused.update(source.words.split())
        else:
            lost.update(source.words.split())
    again = find_sources(history, system, lost | excused)
    gone = lost.difference(*(source.words.split() for source in again))
    return tuple(sorted((*kept, *again), key=lambda source: source.at)), gone


def after_trimming(
    sources: tuple[Source, ...], history: History, system: str, first: int, shift: int
) -> tuple[Source, ...]:
    """Finds anew the words of the messages that a client has dropped behind a greeting or an example which it keeps.

    `first` is where the first reply after those stood, and `shift` is how far the later messages have moved.
    """
    dropped = range(first - 1, first - shift) if shift < 0 else ()
    words = {word for source in sources if source.at in dropped for word in source.words.split()}
    return (*(source for source in sources if source.at not in dropped), *find_sources(history, system, words))


def taken_back(window: Window, gone: Set[str], length: int) -> Window:
    """The window without the hidden text that has any of those words. `length` is the history's."""
    notes = {name: without(text, gone) for name, text in window.notes.items()}
    notes = {name if without(name, gone) else f"note-{n}": text for n, (name, text) in enumerate(notes.items()) if text}
    handoffs = (
        one and replace(one, text=without(one.text, gone)) for one in (*window.earlier_handoffs, window.handoff)
    )
    *earlier, handoff = (one if one and one.text else None for one in handoffs)
    turns = tuple(
        turn
        if all(gone.isdisjoint(words_of(*round_texts(one))) for one in (*turn.rounds, turn.reply) if one)
        else replace(turn, rounds=(), reply=None)
        for turn in window.turns
    )
    if turns != window.turns:
        window = replace(window.without_turns(length), turns=turns)
    return replace(window, notes=notes, handoff=handoff, earlier_handoffs=tuple(filter(None, earlier)))


def without(text: str, gone: Set[str]) -> str:
    if gone.isdisjoint(words_of(text)):
        return text
    kept = (one if gone.isdisjoint(words_of(one)) else "\n" * one.endswith("\n") for one in _SENTENCE.findall(text))
    return "".join(kept).strip()


def _saves_space(source: Source, history: History, shift: int) -> bool:
    """Dropping the oldest messages, compacting them, or blanking or truncating a result takes nothing back."""
    dropped = history.roles.find(Role.ASSISTANT) - shift + _SUMMARY_MESSAGES
    is_in_the_middle = source.follows and source.follows in history.digests[: source.at]
    if shift < 0 and source.front != _front(history) and source.at < dropped and not is_in_the_middle:
        return True
    places = range(max(0, source.at + min(0, shift)), min(len(history), source.at + max(0, shift) + 1))
    return any(
        _is_abridged(result.text, source.length)
        for at in (places if source.call_id else ())
        for result in history[at].results
        if result.call_id == source.call_id
    )


def _is_abridged(result: str, length: int) -> bool:
    """Whether a result that had `length` characters was blanked or truncated, and not for the sake of secrecy."""
    if len(result) <= _LONGEST_PLACEHOLDER:
        if _WITHHELD.search(result):
            return False
        if _BLANK.search(result):
            return True
    return length > max(_LONGEST_PLACEHOLDER, len(result) * 3 // 2) and bool(_SHORTENED.search(result))


def _searchable(text: str) -> str:
    """A card or telephone number is also added in one piece, since a model may group its digits in another way."""
    numbers = (number.replace(" ", "").replace("-", "") for number in _GROUPED_DIGITS.findall(text))
    return "\n".join([text.lower(), *numbers])


def _place(text: str, word: str) -> int:
    """Where the word stands whole, or -1."""
    at, may_go_on = text.find(word), len(word) == _LONGEST_WORD
    while at >= 0 and not _PAIR.match(word):
        if not (at and _RUN.match(text, at - 1, at)) and (
            may_go_on or not _RUN.match(text, at + len(word), at + len(word) + 1)
        ):
            break
        at = text.find(word, at + len(word))
    return at


def _text(history: History, system: str, index: int) -> str:
    if index == _SYSTEM:
        return "\n".join([system, *(history[at].text for at in range(history.head))])
    return history.load(index).transcript()


def _front(history: History) -> int:
    first_reply = history.roles.find(Role.ASSISTANT)
    return history.digests[first_reply] if first_reply >= 0 else 0


def _reply_before(history: History, index: int) -> int:
    at = history.roles.rfind(Role.ASSISTANT, 0, index)
    return history.digests[at] if at >= 0 and history.digests.count(history.digests[at]) == 1 else 0


def _sources(history: History, index: int, words: list[str]) -> Iterator[Source]:
    """One for each result of the message, since a client may blank one and edit another, and one for the rest."""
    if index == _SYSTEM:
        yield Source(" ".join(words), index)
        return
    source = Source("", index, history.digests[index], _front(history), follows=_reply_before(history, index))
    for result in history[index].results:
        text = _searchable(result.text)
        if held := {word for word in words if _place(text, word) >= 0}:
            yield replace(source, words=" ".join(sorted(held)), call_id=result.call_id, length=len(result.text))
            words = [word for word in words if word not in held]
    if words:
        yield replace(source, words=" ".join(words))
