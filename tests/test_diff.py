"""The diff on its own: random changes to a history, and what it makes of them."""

import json
import random

import pytest

from tests.inprocess import seeds
from transom.history.diff import diff
from transom.history.numbering import number_new
from transom.history.outline import Outline, StoredOutline, rebuilt
from transom.wire.apis import CHAT
from transom.wire.reader import Reader

ROLES = {"u": "user", "a": "assistant", "s": "system"}


def history_of(names):
    """The first letter of each name is its message's role."""
    messages = [{"role": ROLES[name[0]], "content": name} for name in names]
    return Reader(0).read(CHAT, json.dumps({"model": "m", "messages": messages}).encode()).history


def labels(before, after):
    """What became of the messages that were not simply kept. The reply to `before` is named `a!`."""
    old, new = before.split(), after.split()
    found = diff(number_new(history_of(old), None).outline, history_of(new), new.index("a!"))
    return {
        **{old[pair.old]: "moved" for pair in found.moved},
        **{old[pair.old]: f"changed to {new[pair.new]}" for pair in found.changed},
        **{old[at]: "gone" for at in found.gone},
        **{new[at]: "added" for at in found.added},
    }


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("s1 u1 a1 u2", "s2 u1 a1 u2 a! u3", {}),
        ("u1 a1 u2 a2 u3", "u2 a2 u3 a! u4", {"u1": "gone", "a1": "gone"}),
        ("u1 a1 u2 a2 u3", "u1 a1 uX a2 u3 a! u4", {"u2": "changed to uX"}),
        ("u1 a1 u2 a2 u3", "u1 a1 u2 aX u3 a! u4", {"a2": "changed to aX"}),
        ("u1 uN a1 u2 a2 u3", "u1 a1 u2 a2 uN u3 a! u4", {"uN": "moved"}),
        ("u1 a1 u2 sN", "u1 a1 u2 a! u3 sN", {"sN": "moved"}),
        ("u1 a1 u2", "u1 a1 uF aF u2 a! u3", {"uF": "added", "aF": "added"}),
        ("u1 a1 u2 a2 u3", "u1 a1 s9 a2 u3 a! u4", {"u2": "gone", "s9": "added"}),
    ],
)
def test_each_message_gets_its_label(before, after, expected):
    assert labels(before, after) == expected


def test_a_trimmed_chat_that_repeats_itself_has_lost_its_front():
    old, new = ["u", "a"] * 5 + ["u"], ["u", "a"] * 4 + ["u", "a!", "u"]
    assert diff(number_new(history_of(old), None).outline, history_of(new), 9).gone == [0, 1]


@pytest.mark.parametrize("seed", seeds(40))
def test_every_message_has_exactly_one_label_and_it_is_true(seed):
    rng = random.Random(seed)

    def name():
        return rng.choice("ua") + str(rng.randrange(rng.choice([3, 1000])))

    old = [name() for _ in range(rng.randrange(1, 60))]
    new = list(old)
    for _ in range(rng.randrange(8)):
        at = rng.randrange(len(new) + 1)
        moved = new[at : at + rng.randrange(4)]
        new[at : at + len(moved)] = [name() for _ in range(rng.randrange(3))]
        if rng.random() < 0.3:
            new.insert(rng.randrange(len(new) + 1), (moved or ["u0"])[0])
    found = diff(number_new(history_of(old), None).outline, history_of([*new, "a!"]), len(new))

    kept = [(run.old + n, run.new + n) for run in found.kept for n in range(run.length)]
    assert kept == sorted(kept) == sorted(kept, key=lambda pair: pair[1])
    assert all(old[then] == new[now] for then, now in (*kept, *found.moved))
    assert all(old[then] != new[now] and old[then][0] == new[now][0] for then, now in found.changed)
    pairs = [*kept, *found.moved, *found.changed]
    assert sorted([then for then, _ in pairs] + found.gone) == list(range(len(old)))
    assert sorted([now for _, now in pairs] + found.added) == list(range(len(new)))
    assert not {old[at] for at in found.gone} & {new[at] for at in found.added}


def test_an_outline_is_rebuilt_from_its_pieces_or_not_at_all():
    whole = number_new(history_of(["u1", "a1", "u2", "a2"]), None).outline
    first_two, last_two = whole.followed_by([(0, 2)]), whole.followed_by([(2, 4)])
    stored = {1: StoredOutline(0, [first_two.data]), 2: StoredOutline(1, [(0, 2), last_two.data])}
    assert rebuilt(2, stored, {}.get).data == whole.data
    assert rebuilt(2, {2: stored[2]}, {1: Outline(first_two.data)}.get).data == whole.data
    assert rebuilt(2, {2: stored[2]}, {}.get) is None
