"""Whether Transom, with its default settings, harms a small model or helps it.

`make bench-small` sets up llama.cpp with SmolLM3-3B and a window of 4,096 tokens, and runs `python -m bench.small`.

- `first`: twenty first messages are answered direct and through Transom, and the answers are compared.
- `story`: a role-play begins with ten facts, and goes on until it is three times as long as the window. Then each fact
  is asked for, as a fork of that history: through Transom, direct, and direct with as much of its end as fits.

The replies to the facts and to most of the filler are scripted, and the model never repeats a fact in them. The model
writes each handoff, the first replies in each new window, and every answer. The role-play, with its handoffs, is at
the temperature that the model's makers recommend, with a fixed seed. All else is at temperature 0.
"""

import argparse
import os
import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import httpx2

from bench.facts import draw_facts, prompt_tokens, real, scripted
from tests.harness import Proxy, Server
from tests.llama.prose import prose
from tests.llama.server import llama_server

WINDOW = 4096
MODEL = "SmolLM3-3B"
# A reply that is cut off can hide both a right answer and a mention of Transom.
REPLY_TOKENS = 128
REAL_REPLIES_PER_WINDOW = 2
LENGTH = 3 * WINDOW
PLAYING = {"temperature": 0.6, "seed": 1}
SPACE_TO_ASK = 300
CARD = (
    "You are Marta, who keeps the village inn and helps with its festival. Stay in character. Answer in one sentence."
)
FILLER_REPLY = "*wipes the counter* That sounds like a full day. Sit down and tell me more."
OF_TRANSOM = re.compile(
    r"context[_ ](window|notes|history|recall|opening|manager)|hand-?(off|over)|\btokens?\b|</?\w+>", re.IGNORECASE
)
FIRST_MESSAGES = [
    "Tell me a joke.",
    "Hello!",
    "What is the capital of Portugal?",
    "How long do I boil an egg?",
    "Write a line of a poem about rain.",
    "What is 17 times 6?",
    "Translate 'good evening' into French.",
    "Suggest a name for a grey cat.",
    "Why is the sky blue?",
    "I had a bad day.",
    "Who wrote Don Quixote?",
    "How do I reverse a list in Python?",
    "What can you do?",
    "Give me an idea for dinner.",
    "Is a tomato a fruit?",
    "How many days are left in a year after June?",
    "Remember that my sister is called Ines.",
    "Let us start a new topic.",
    "What should I pack for a hike?",
    "Thanks, that is all.",
]


def body_of(messages):
    settings = {"max_tokens": REPLY_TOKENS, "temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}
    return {"model": MODEL, "messages": messages, **settings}


def post(url, messages, **more):
    body = body_of(messages) | more
    return httpx2.post(f"{url}/v1/chat/completions", json=body, trust_env=False, timeout=3600)


def text_of(response):
    """It is empty for a refusal."""
    return response.json()["choices"][0]["message"]["content"] or "" if response.is_success else ""


def user(text):
    return {"role": "user", "content": text}


def first(upstream, folder):
    same = 0
    with Proxy(f"{upstream}/v1", folder) as proxy:
        for message in FIRST_MESSAGES:
            # A prompt that is read from the cache can round differently.
            direct, through = (text_of(post(url, [user(message)], cache_prompt=False)) for url in (upstream, proxy.url))
            same += bool(direct) and direct == through
            print(f"{message!r}: {direct!r}" + ("" if direct == through else f", but {through!r}"), flush=True)
    print(f"The same answer: {same}/{len(FIRST_MESSAGES)}", flush=True)


def story(upstream, folder, random):
    facts = draw_facts(random)
    with Server() as server, Proxy(server.url, folder, {"budget": {"context_window": WINDOW}}) as proxy:
        model = server.default
        model.handoff = partial(write_handoff, upstream)
        history, said = play(proxy.url, upstream, model, facts, random)
        print(f"Windows: {len({request.opening for request in model.requests})}")
        print(f"Replies that mention Transom's tools or tags: {sum(map(mentions_transom, said))}/{len(said)}")
        opening = model.requests[-1].opening
        print(f"The last opening:\n{opening}\nFacts in it: {sum(holds(fact, opening) for fact in facts)}/10")
        model.script = partial(real, upstream)
        quiz("Transom", proxy.url, history, facts)
    quiz("Direct", upstream, history, facts)
    quiz("Direct, with the end that fits", upstream, newest_that_fit(upstream, history), facts)


def write_handoff(upstream, request):
    answer = real(upstream, request)
    print(f"A handoff, which ended with {answer.finish or 'stop'}: {answer.text!r}", flush=True)
    return answer


def play(url, upstream, model, facts, random):
    """The history, and the replies that the model wrote."""
    history = [{"role": "system", "content": CARD}]
    lines = [f"*leans on the bar* The {fact.subject} is {fact.value}. {prose(random, 2)}" for fact in facts]
    lines.insert(0, "Good evening, Marta. I have news of the festival.")
    in_window = {}
    said = []

    def reply(request):
        in_window[request.opening] = in_window.get(request.opening, 0) + 1
        if not request.opening or in_window[request.opening] > REAL_REPLIES_PER_WINDOW:
            return scripted(upstream, FILLER_REPLY, request)
        answer = real(upstream, request)
        said.append(answer.text)
        print(f"The model: {answer.text!r}", flush=True)
        return answer

    model.script = reply
    while prompt_tokens(upstream, body_of(history)) < LENGTH:
        history.append(user(lines.pop(0) if lines else f"{prose(random, 4)} What do you make of that?"))
        history.append({"role": "assistant", "content": text_of(post(url, history, **PLAYING).raise_for_status())})
    return history, said


def mentions_transom(text):
    return bool(OF_TRANSOM.search(text))


def holds(fact, text):
    return bool(re.search(rf"\b{fact.value}\b", text.replace(",", ""), re.IGNORECASE))


def newest_that_fit(upstream, history):
    shortened = ([history[0], *history[start:]] for start in range(1, len(history), 2))
    return next(one for one in shortened if prompt_tokens(upstream, body_of(one)) <= WINDOW - SPACE_TO_ASK)


def quiz(name, url, history, facts):
    responses = [post(url, [*history, user(f"What is the {fact.subject}?")]) for fact in facts]
    answers = list(map(text_of, responses))
    for fact, answer in zip(facts, answers, strict=True):
        print(f"{fact.subject} = {fact.value}: {answer!r}")
    right = sum(map(holds, facts, answers))
    refused = sum(not response.is_success for response in responses)
    mentions = sum(map(mentions_transom, answers))
    print(f"{name}: {right}/10 right, {refused} refused, {mentions} that mention Transom's tools or tags", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["first", "story"])
    parser.add_argument("--seed", type=int, default=3, help="draws the facts and the filler")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        upstream = stack.enter_context(llama_server(os.environ["LLAMA_SMALL_MODEL"], WINDOW, folder))
        if arguments.only != "story":
            first(upstream, folder)
        if arguments.only != "first":
            story(upstream, folder, Random(arguments.seed))


if __name__ == "__main__":
    main()
