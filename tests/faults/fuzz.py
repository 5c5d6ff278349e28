"""`python -m tests.faults.fuzz READER [libFuzzer flags]`, with atheris on the path.

It goes on after a finding, and keeps the shortest input for each place that raised in `findings/`, where
`make test-faults` replays it. Its status is 1 if it found anything. The corpus grows in `.cache/fuzz/`.
"""

import random
import subprocess
import sys
import traceback
from pathlib import Path

FINDINGS = Path(__file__).with_name("findings")


def fuzz(name, corpus, flags):
    import atheris

    with atheris.instrument_imports(include=["transom"]):
        from tests.faults.readers import READERS
    from tests.faults.seeds import bend, seeds

    shortest = {}

    def one(data):
        try:
            READERS[name](data)
        except Exception as error:  # noqa: BLE001
            frames = traceback.extract_tb(error.__traceback__)
            frame = [frame for frame in frames if "transom" in frame.filename or "faults" in frame.filename][-1]
            place = f"{name}-{Path(frame.filename).stem}-{frame.name.strip('_<>')}-{type(error).__name__}"
            if place not in shortest:
                print(f"FINDING {place}", *traceback.format_exception(error)[-4:], sep="\n", flush=True)
                (corpus.parent / f"{name}.found").touch()
            if len(data) < shortest.get(place, 2**30):
                shortest[place] = len(data)
                (FINDINGS / place).write_bytes(data)

    def mutate(data, most, seed):
        dice = random.Random(seed)
        bent = bend(data, dice) if dice.random() < 0.7 else None
        return bent if bent and len(bent) <= most else atheris.Mutate(data, most)

    for number, seed in enumerate(seeds(name)):
        (corpus / f"seed-{number}").write_bytes(seed)
    limits = ["-max_len=16384", "-timeout=20", "-rss_limit_mb=1024", f"-artifact_prefix={FINDINGS}/{name}-"]
    atheris.Setup(
        [name, str(corpus), *limits, "-verbosity=0", "-print_final_stats=1", *flags], one, custom_mutator=mutate
    )
    atheris.Fuzz()


def main(name, *flags):
    corpus = Path(".cache/fuzz", name)
    corpus.mkdir(parents=True, exist_ok=True)
    if "--child" in flags:
        return fuzz(name, corpus, flags[1:])
    # libFuzzer ends its process itself, so another has to give the verdict.
    found = corpus.with_suffix(".found")
    found.unlink(missing_ok=True)
    status = subprocess.call([sys.executable, "-m", __spec__.name, name, "--child", *flags])
    return status or found.exists()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
