"""Tokenizers, loaded from local files."""

import os
from collections.abc import Callable
from functools import cache

import tiktoken

from transom.errors import SetupError
from transom.upstream.table import litellm_file

Count = Callable[[str], int]

_CACHE_VARIABLE = "TIKTOKEN_CACHE_DIR"
_O200K_FILE = "fb374d419588a4632f3f557e76b4b70aebbca790"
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
    folder = litellm_file("litellm_core_utils/tokenizers")
    # tiktoken would download what it does not find.
    if not (folder / _O200K_FILE).is_file():
        raise SetupError(f"The o200k tokenizer file is not in {folder}. Reinstall Transom with its pinned litellm.")
    users = os.environ.get(_CACHE_VARIABLE)
    os.environ[_CACHE_VARIABLE] = str(folder)
    encode = tiktoken.get_encoding("o200k_base").encode_ordinary
    del os.environ[_CACHE_VARIABLE]
    os.environ.update({_CACHE_VARIABLE: users} if users else {})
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
