"""Plays the conversation of walkthrough.md through a real server, before a scripted model, and quotes its requests."""

import re
import textwrap
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.harness import Conversation, Proxy, Reply, Server

PAGE = Path(__file__).with_suffix(".md")
WINDOW = 4000
_WIDTH = 110
_SLOT = re.compile(r"(<!-- request: (\w+) -->\n```text\n).*?(```)", re.DOTALL)
_READINGS = re.compile(r"(Hour 0: [^\n]*\n)[^<]*Hour \d+: [^\n<]*")
_RANDOM_ID = re.compile(r"(?<= id: )[\w-]+")

SYSTEM = "You help to plan a vegetable garden."
EXCHANGES = [
    ("I am starting a vegetable garden. From now on, give all measures in metres.", "Gladly. What will you grow?"),
    ("Leeks and beans.", "Set the leeks 0.15 metres apart, in holes made with a dibber. The beans need poles."),
]
QUESTION = "How far apart should the leeks be?"
HANDOFF = """\
- Facts: The user is starting a garden with leeks and beans, and sends a soil sensor's log each day.
- Open: The soil is warm enough, and sowing comes next.
- Instructions: Give all measures in metres."""


def sensor_log(day):
    readings = (f"Hour {hour}: soil {9 + (hour + day) % 5} degrees, moisture {40 + hour}%" for hour in range(24))
    return "\n".join([f"Here is the sensor's log for day {day}.", *readings])


def played():
    """The requests that the page shows, by the names of their places in it."""
    with TemporaryDirectory() as folder, Server() as server:
        model = server.model(WINDOW)
        model.handoff = lambda _: Reply(HANDOFF)
        with Proxy(server.url, Path(folder), {"budget": {"context_window": WINDOW}}) as proxy:
            talk = Conversation(proxy.url, model, "gpt-5", "chat", system=SYSTEM)

            def say(text, answer):
                model.queue(Reply(answer))
                return talk.say(text)

            first, *_ = (say(*exchange) for exchange in EXCHANGES)
            for day in count(1):
                if (rolled := say(sensor_log(day), f"The soil was warm enough on day {day}.")).window > 1:
                    break
            recalled = say(QUESTION, "They should be 0.15 metres apart.")
    reminded = next(turn for turn in talk.turns if "reminder" in turn.events)
    return {
        "first": shown(first.request.messages, first.request.tools),
        "reminder": shown(reminded.request.unanswered),
        "ask": shown([talk.asks[0].last]),
        "opening": shown(rolled.request.messages),
        "recall": shown(recalled.request.unanswered),
    }


def shown(messages, tools=()):
    blocks = [f"TOOLS\n{', '.join(tools)}"] if tools else []
    for message in messages:
        text = _RANDOM_ID.sub("…", _READINGS.sub(r"\1(more readings)", message.text))
        lines = (textwrap.fill(line, _WIDTH, break_on_hyphens=False) for line in text.splitlines())
        blocks.append("\n".join([message.role.upper(), *lines]))
    return "\n\n".join(blocks) + "\n"


def filled(page):
    requests = played()
    return _SLOT.sub(lambda slot: f"{slot[1]}{requests[slot[2]]}{slot[3]}", page)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text("utf-8")), "utf-8")
