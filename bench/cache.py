"""Cache reads on the recorded coding runs, through Messages at 32k, under Anthropic's rules. Fails under 92%."""

import sys
import tempfile
from pathlib import Path

from tests.harness import Proxy, Server, check_fits
from tests.test_prompt_cache import check_only_the_new_is_written, through_messages

RUNS = ("cc-log-viewer", "cc-sound-recorder", "openhands-ponyc-4588", "pi-refactor", "zh-kimi-staged")
LEAST_READ = 0.92


def print_row(name, requests):
    answers = [request.answer for request in requests]
    prompt = sum(answer.usage[0] for answer in answers)
    read, written = (
        sum(answer.cached for answer in answers) / prompt,
        sum(answer.written for answer in answers) / prompt,
    )
    print(f"| {name} | {len(requests)} | {prompt:,} | {read:.1%} | {written:.1%} |", flush=True)
    return read


def main():
    played = []
    print("| Run | Upstream calls | Prompt tokens | Read | Written |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder, Server() as server, Proxy(server.url, Path(folder)) as proxy:
        for name in RUNS:
            played.append(through_messages(name, server, proxy))
            print_row(f"`{name}`", played[-1])
    read = print_row("Together", [request for requests in played for request in requests])
    for requests in played:
        check_fits(requests)
        check_only_the_new_is_written(requests)
    return 0 if read >= LEAST_READ else 1


if __name__ == "__main__":
    sys.exit(main())
