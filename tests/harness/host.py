"""A program that uses `wrap`, forks, and ends without closing anything. It fails if Transom changed its process."""

import logging
import os
import signal
import sys
import threading
from pathlib import Path

import openai
import psutil


def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), logging.root.level, [*logging.root.handlers], handlers, sys.getswitchinterval()


def chat(client, turns):
    history = []
    for turn in range(turns):
        history.append({"role": "user", "content": f"Question {turn} of {turns}."})
        response = client.chat.completions.with_raw_response.create(model="gpt-5", messages=history)
        history.append(response.parse().choices[0].message.to_dict())
    return response.headers["x-transom-conversation"]


def outlive_the_main_thread(client):
    """From then on, Python's executors take no work."""
    threading.main_thread().join()
    history = [{"role": role, "content": "Hello."} for role in ("user", "assistant", "user")]
    response = client.chat.completions.with_raw_response.create(
        model="gpt-5-mini", messages=history, extra_headers={"x-transom": "rollover"}
    )
    assert response.headers["x-transom-events"] == "rollover"


def main():
    before = state()
    import transom

    client = transom.wrap(openai.OpenAI(max_retries=0))
    if not (child := os.fork()):
        signal.alarm(60)
        chat(client, 1)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    Path("conversation").write_text(chat(client, 3))
    assert state() == before
    assert not {"litellm", "uvicorn"} & sys.modules.keys()
    assert psutil.CONN_LISTEN not in [one.status for one in psutil.Process().net_connections()]
    assert [thread for thread in threading.enumerate() if not thread.daemon] == [threading.main_thread()]
    threading.Thread(target=outlive_the_main_thread, args=[client]).start()


if __name__ == "__main__":
    main()
