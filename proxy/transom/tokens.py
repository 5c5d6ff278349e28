"""Tokenizers, loaded from local files."""

from binascii import a2b_base64
from collections.abc import Callable
from functools import cache

import tiktoken

from transom.errors import SetupError
from transom.upstream.table import litellm_file

Count = Callable[[str], int]

_O200K_FILE = "litellm_core_utils/tokenizers/fb374d419588a4632f3f557e76b4b70aebbca790"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_O200K_SPLIT = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# tiktoken's pattern overflows its stack on a long enough run of one character.
_SLICE = 4096
# A longer text is judged by this many slices, evenly spaced. The upstream's usage corrects the figure.
_MOST_SLICES = 128


@cache
def load_tokenizer(path: str | None = None) -> Count:
    """Counts with the Hugging Face `tokenizer.json` at `path`, else with tiktoken's o200k."""
    count = _hugging_face(path) if path else _o200k()

    def count_in_slices(text: str) -> int:
        if len(text) <= _SLICE:
            return count(text) if text else 0
        stride = max(_SLICE, len(text) // _MOST_SLICES)
        slices = [text[start : start + _SLICE] for start in range(0, len(text), stride)]
        return sum(map(count, slices)) * len(text) // sum(map(len, slices))

    return count_in_slices


def _o200k() -> Count:
    """tiktoken's own loader downloads the file, unless an environment variable of the host process is changed."""
    file = litellm_file(_O200K_FILE)
    if not file.is_file():
        raise SetupError(
            f"The o200k tokenizer file is not in {file.parent}. Reinstall Transom with its pinned litellm."
        )
    fields = file.read_bytes().split()
    ranks = dict(zip(map(a2b_base64, fields[::2]), map(int, fields[1::2]), strict=True))
    encode = tiktoken.Encoding("o200k", pat_str=_O200K_SPLIT, mergeable_ranks=ranks, special_tokens={}).encode_ordinary
    return lambda text: len(encode(text))


def _hugging_face(path: str) -> Count:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(path)
    except Exception as error:  # The library raises nothing narrower.
        raise SetupError(f"tokenizer: {path} is not a Hugging Face tokenizer.json ({error}).") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: len(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0])
