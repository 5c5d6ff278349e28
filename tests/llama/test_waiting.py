"""How long a user waits for the first token of a turn that opens a new window. Times are reported, not asserted."""

import time
from random import Random
from statistics import median

import openai

from tests.harness.background import WATCHED, Watch

from .conftest import WINDOW
from .prose import prose

ROLLOVERS = 3


def first_token_times(url, seed, on_the_spot):
    """Seconds, for turns inside a window and for rollover turns. Each pause outlasts any prepared handoff."""
    random, messages, window, left = Random(seed), [{"role": "system", "content": "Be brief."}], 1, WINDOW
    inside, rollovers = [], []
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        while len(rollovers) < ROLLOVERS:
            messages.append({"role": "user", "content": f"{prose(random, 8)} What should we do next?"})
            # Asked for this early, a rollover finds no handoff prepared.
            headers = {"x-transom": "rollover"} if on_the_spot and left < WINDOW // 3 else {}
            watch, began = Watch(WATCHED[url]), time.perf_counter()
            stream = client.chat.completions.create(
                model="local", messages=messages, max_tokens=32, temperature=0, stream=True, extra_headers=headers
            )
            said = [(time.perf_counter(), text) for c in stream if c.choices and (text := c.choices[0].delta.content)]
            messages.append({"role": "assistant", "content": "".join(text for _, text in said)})
            headers = stream.response.headers
            watch.settle(headers)
            before, window, left = window, int(headers["x-transom-window"]), int(headers["x-transom-tokens-left"])
            (rollovers if window > before else inside).append(said[0][0] - began)
    return inside, rollovers


def test_a_prepared_handoff_spares_the_wait(serve, record_property):
    _, url = serve("LLAMA_MODEL", tools=False)
    _, before = first_token_times(url, 1, on_the_spot=True)
    waits = WATCHED[url].log.count('"waited_for_handoff"')
    inside, after = first_token_times(url, 2, on_the_spot=False)
    later_waits = WATCHED[url].log.count('"waited_for_handoff"') - waits
    record_property(
        "figures",
        f"first token of a rollover turn, median of {ROLLOVERS}: {median(before):.2f} s with the handoff asked then, "
        f"{median(after):.2f} s with it prepared ({later_waits} still waited); {median(inside):.2f} s inside a window",
    )
    # A model this small sometimes gives no good handoff, and is asked again at the rollover.
    assert later_waits < waits == ROLLOVERS
