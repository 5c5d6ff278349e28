"""What the reader takes from an earlier body, and which bodies it refuses to parse."""

import json
import random
from itertools import pairwise

import pytest

from tests.harness import words
from transom.errors import Problem
from transom.history.history import HistoryFacts
from transom.wire import reader as module
from transom.wire.apis import CHAT
from transom.wire.reader import Reader
from transom.wire.rope import Rope


def body_of(texts, **fields):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return json.dumps({"model": "m", "messages": messages, **fields}).encode()


def read(reader, body):
    known = reader.known_start(CHAT, Rope([body]))
    return len(known.start.ends) if known else 0, reader.read(CHAT, body)


def facts(request):
    parsed = request.parsed
    return request.fields, parsed.starts, parsed.ends, [getattr(parsed.facts, name) for name in HistoryFacts.__slots__]


@pytest.mark.parametrize("depth", [1, 5])
def test_only_the_rewritten_messages_are_read_again(depth):
    reader, texts = Reader(2**24), [words(50, seed=n) for n in range(101)]
    for turn in range(40):
        sent = texts.copy()
        sent[-depth] = f"{words(500, seed=turn)} {sent[-depth]}"
        reused, request = read(reader, body := body_of(sent, seed=turn))
        assert reused == (len(texts) - 2 - depth if turn else 0)
        assert facts(request) == facts(Reader(0).read(CHAT, body))
        texts += [f"Reply {turn}.", f"Question {turn}."]


def test_an_early_edit_of_the_same_length_is_seen():
    reader, texts = Reader(2**24), [f"{n} {words(50, seed=n)}" for n in range(101)]
    read(reader, body_of(texts))
    for index in (90, 3):
        texts[index] = texts[index].upper()
        assert facts(read(reader, body := body_of(texts))[1]) == facts(Reader(0).read(CHAT, body))


def test_where_a_body_is_parted_changes_nothing(monkeypatch):
    monkeypatch.setattr("transom.wire.rope._LEAST_MEAN_PIECE", 0)
    reader, dice, texts = Reader(2**24), random.Random(0), [words(50, seed=n) for n in range(101)]
    for turn in range(60):
        at = dice.randrange(len(texts))
        texts[at] = texts[at].swapcase() if turn % 3 == 2 else texts[at]
        body = body_of(texts := [*texts, f"Reply {turn}.", f"Question {turn}."], seed=turn)
        cuts = sorted([0, *dice.choices(range(len(body)), k=dice.choice([1, 9, 900])), len(body), len(body)])
        rope = Rope([body[start:stop] for start, stop in pairwise(cuts)])
        assert turn % 3 != 1 or len(reader.known_start(CHAT, rope).start.ends) == len(texts) - 2
        request = next(filter(None, reader.reading(CHAT, rope)))
        assert facts(request) == facts(Reader(0).read(CHAT, body))
        assert [request.history.load(n).text for n in range(len(texts))] == texts
        assert b"".join(request.span_in_pieces(0, len(texts))) == body[body.index(b"[") + 1 : body.rindex(b"]")]


def test_commas_in_strings_are_not_values():
    csv = '1,2,"[{",\\,4,5,,,,,,,,\n' * 450_000
    assert csv.count(",") > module.MAX_VALUES
    assert Reader(0).read(CHAT, body_of(["Sum it.", "Yes.", csv])).history[2].text == csv


@pytest.mark.parametrize("text", ["a,", '",', "\\", '\\"', ",\\\\"])
@pytest.mark.parametrize("padding", range(4))
def test_a_flood_of_values_is_told_from_text_wherever_an_escape_falls(monkeypatch, text, padding):
    monkeypatch.setattr(module, "MAX_VALUES", 100)
    monkeypatch.setattr(module, "_SCANNED_AT_ONCE", 7)
    texts = [" " * padding + text * 200, "," * 200]
    assert len(Reader(0).read(CHAT, body_of(texts)).history) == 2
    with pytest.raises(Problem, match="JSON values"):
        Reader(0).read(CHAT, body_of(texts, stop=[text] * 101))


def test_a_long_history_of_known_messages_is_read_in_slices():
    texts = [f"Message {n}" for n in range(20_000)]
    reader = Reader(10**9)
    reader.read(CHAT, body_of(texts))
    *pauses, request = reader.reading(CHAT, Rope([body_of(texts[1:] + texts[:1])]))
    assert len(pauses) >= 4
    assert [item.text for item in map(request.history.peek, range(len(texts)))] == texts[1:] + texts[:1]


@pytest.mark.parametrize("lookalikes", [1, 20])
@pytest.mark.parametrize("decoy", [{"messages": [{"role": "user", "content": "No."}]}, '"messages":[{}]'])
def test_nothing_that_looks_like_the_history_is_taken_for_it(decoy, lookalikes):
    others = {"before": [decoy] * lookalikes, 'a"messages': [{}], "after": decoy}
    body = json.dumps({**others, "messages": [{"role": "user", "content": "Yes."}], "last": [decoy]}).encode()
    request = Reader(0).read(CHAT, body)
    assert [request.history[0].text, len(request.history)] == ["Yes.", 1]
    assert {name: json.loads(raw) for name, raw in request.fields.items() if raw} == others | {"last": [decoy]}


def test_of_two_histories_the_last_counts():
    reader, first = Reader(2**24), body_of([words(50, seed=n) for n in range(101)])
    both = first[:-1] + b"," + body_of(["Only this."])[1:]
    for body in (both, first, both):
        assert len(reader.read(CHAT, body).history) == (1 if body is both else 101)


def test_the_fields_on_both_sides_of_the_history_count_toward_their_limit():
    before, after = ({f"{side}{n}": 0 for n in range(module.MAX_FIELDS // 2)} for side in "ab")
    with pytest.raises(Problem, match="fields"):
        Reader(0).read(CHAT, json.dumps({**before, "messages": [], **after}).encode())
