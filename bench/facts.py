"""What a real model still knows two windows later, through Transom and through a sliding window.

`make bench-facts` sets up llama.cpp with SmolLM2-1.7B and runs `python -m bench.facts`.

Ten facts are planted after the first message, five in user messages and five in tool results, each acknowledged by a
scripted reply that does not repeat it. Filler follows until Transom has opened two more windows and a sliding window
has lost the last fact. Each question is then asked as a fork of that history, and is right if the answer holds the
planted value. It is "carried" if the window still holds it, and "recalled" if only recall has brought it back.
Answers and uses of Transom's tools are the model's own, at temperature 0. Unless `--unscripted` is given, replies to
the filler are scripted and handoffs are empty, which takes a CPU a fraction of the time.
"""

import argparse
import json
import os
import re
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import NamedTuple

import httpx2
import openai

from tests.harness import Call, Error, Proxy, Reply, Server
from tests.llama.prose import prose
from tests.llama.server import count_tokens, llama_server

WINDOW = 2048
REPLY_TOKENS = 24
ANSWER_TOKENS = 48
SPACE_TO_ASK = 300
SYSTEM = "You help to organise a village festival. Answer in one short sentence."
TASK = "I will send you news and files about the festival, and ask about them later."
FILLER_REPLY = "Yes, that was a good day."
# A small model may repeat one search up to the bound, and each round takes a CPU ten seconds.
CONFIG = {"budget": {"context_window": WINDOW, "max_hidden_rounds": 1}}

NUMBERS = [str(number) for number in range(1000, 10_000)]
WORDS = ["walnut", "falcon", "juniper", "marble", "otter", "saffron", "thistle", "comet", "badger", "indigo", "quartz"]
TOWNS = ["Ghent", "Tartu", "Porto", "Bergen", "Lucca", "Graz", "Cork", "Brno", "Turku", "Nantes", "Utrecht", "Split"]
SUBJECTS = {
    **dict.fromkeys(["code of the gate", "number of the permit", "price of the marquee", "code of the safe"], NUMBERS),
    **dict.fromkeys(["number of the insurance policy", "budget for fireworks", "number of printed flyers"], NUMBERS),
    **dict.fromkeys(["wifi password", "name of the ferry", "name of the mascot", "radio call sign"], WORDS),
    **dict.fromkeys(["name of the prize cake", "name of the hotel", "password of the till"], WORDS),
    **dict.fromkeys(["home town of the choir", "home town of the juggler", "home town of the judge"], TOWNS),
    **dict.fromkeys(["destination of the raffle trip", "town of the brewery", "town of next year's fair"], TOWNS),
}


class Fact(NamedTuple):
    subject: str
    value: str
    source: str


def draw_facts(random):
    facts = []
    for at, subject in enumerate(random.sample(list(SUBJECTS), 10)):
        unused = [value for value in SUBJECTS[subject] if value not in {fact.value for fact in facts}]
        facts.append(Fact(subject, random.choice(unused), "tool" if at % 2 else "user"))
    return facts


def plant(fact, number):
    text = f"The {fact.subject} is {fact.value}."
    if fact.source == "user":
        return [{"role": "user", "content": text}, {"role": "assistant", "content": f"Thanks for item {number}."}]
    path, call_id = f"report-{number}.txt", f"call_{number}"
    function = {"name": "read_file", "arguments": json.dumps({"path": path})}
    return [
        {"role": "user", "content": f"Please read {path}."},
        {"role": "assistant", "content": "", "tool_calls": [{"id": call_id, "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": call_id, "content": text},
        {"role": "assistant", "content": f"I have read {path}."},
    ]


def prompt_tokens(upstream, body):
    prompt = httpx2.post(f"{upstream}/apply-template", json=body, trust_env=False, timeout=600).json()["prompt"]
    return count_tokens(upstream, prompt)


def scripted(upstream, text, request):
    return Reply(text, usage=(prompt_tokens(upstream, request.body), count_tokens(upstream, text)))


def real(upstream, request):
    response = httpx2.post(f"{upstream}/v1/chat/completions", json=request.body, trust_env=False, timeout=3600)
    body = response.json()
    if not response.is_success:
        return Error(response.status_code, body)
    (choice,), usage = body["choices"], body["usage"]
    made = [Call(**call["function"]) for call in choice["message"].get("tool_calls") or ()]
    return Reply(
        choice["message"]["content"] or "",
        made,
        usage=(usage["prompt_tokens"], usage["completion_tokens"]),
        finish="length" if choice["finish_reason"] == "length" else None,
    )


def reply_to(url, messages, max_tokens):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=3600) as client:
        response = client.chat.completions.with_raw_response.create(
            model="local", messages=messages, max_tokens=max_tokens, temperature=0
        )
        return response.parse().choices[0].message.content or "", response.headers


def converse(proxy_url, upstream, facts, random):
    history = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": TASK}]
    history.append({"role": "assistant", "content": "Go ahead."})
    for number, fact in enumerate(facts, 1):
        history += plant(fact, number)
    planted, window, left = len(history), 1, 0
    # The short messages take the place that a new window would otherwise give to the facts.
    lengths = cycle([8, 1, 0])
    while window < 3 or left < SPACE_TO_ASK or window_start(upstream, history) < planted:
        history.append(
            {"role": "user", "content": f"{prose(random, next(lengths))} Was day {len(history)} good?".strip()}
        )
        text, headers = reply_to(proxy_url, history, REPLY_TOKENS)
        history.append({"role": "assistant", "content": text})
        window, left = int(headers["x-transom-window"]), int(headers["x-transom-tokens-left"])
        print(f"window {window}, {left:>4} tokens left: {text!r}", flush=True)
    return history


def window_start(upstream, history):
    """A sliding window keeps the system prompt and the newest whole turns that leave space for a question."""

    def fits(start):
        body = {"messages": [history[0], *history[start:], {"role": "user", "content": "?"}]}
        return prompt_tokens(upstream, body) <= WINDOW - 2 * ANSWER_TOKENS

    return next(at for at, message in enumerate(history) if message["role"] == "user" and fits(at))


def whence(fact, request):
    if not (value := re.compile(rf"\b{fact.value}\b")).search(request.text):
        return "absent"
    return "carried" if value.search(request.text.removesuffix(request.last.text)) else "recalled"


def score(name, url, history, facts, model):
    right, ways = [], []
    for fact in facts:
        question = {"role": "user", "content": f"What is the {fact.subject}?"}
        model.requests.clear()
        answer, _ = reply_to(url, [*history, question], ANSWER_TOKENS)
        ways.append(whence(fact, next(request for request in model.requests if not request.asks_for_handoff)))
        if found := re.search(rf"\b{fact.value}\b", answer.replace(",", ""), re.IGNORECASE):
            right.append(fact.source)
        verdict = f"{'right' if found else 'wrong'} ({fact.source}, {ways[-1]})"
        print(f"{verdict} {fact.subject} = {fact.value}: {answer!r}", flush=True)
    print(f"{name}: {len(right)}/10 (user messages {right.count('user')}/5, tool results {right.count('tool')}/5)")
    print(", ".join(f"{ways.count(way)} {way}" for way in ("recalled", "carried", "absent")), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=3, help="draws the facts and the filler")
    parser.add_argument("--upstream", help=f"a running llama-server, with a window of {WINDOW} and tool calls")
    parser.add_argument("--unscripted", action="store_true", help="the model also answers filler and writes handoffs")
    parser.add_argument("--no-sliding", action="store_true", help="skip the sliding window")
    arguments = parser.parse_args()
    if not (arguments.upstream or (os.getenv("LLAMA_SERVER") and os.getenv("LLAMA_TOOLS_MODEL"))):
        parser.error("give --upstream, or set LLAMA_SERVER and LLAMA_TOOLS_MODEL, or run `make bench-facts`")
    random = Random(arguments.seed)
    facts = draw_facts(random)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        upstream = arguments.upstream or stack.enter_context(
            llama_server(os.environ["LLAMA_TOOLS_MODEL"], WINDOW, folder, os.getenv("LLAMA_TEMPLATE"))
        )
        server = stack.enter_context(Server())
        proxy, model = stack.enter_context(Proxy(server.url, folder, CONFIG)), server.default
        model.script = model.handoff = partial(real, upstream)
        if not arguments.unscripted:
            model.script, model.handoff = partial(scripted, upstream, FILLER_REPLY), partial(scripted, upstream, "")
        history = converse(proxy.url, upstream, facts, random)
        model.script = partial(real, upstream)
        score("Transom", proxy.url, history, facts, model)
        if not arguments.no_sliding:
            slid = [history[0], *history[window_start(upstream, history) :]]
            score("Sliding window", server.url.removesuffix("/v1"), slid, facts, model)


if __name__ == "__main__":
    main()
