"""One call to an upstream's `/embeddings` route, in the shape that OpenAI, Ollama and llama.cpp share."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

from msgspec import DecodeError, Struct, json

from transom.errors import Problem
from transom.upstream.backend import JSON, Headers, Target, merged, read_body
from transom.wire.codec import as_count, as_object

_BYTES_PER_TOKEN = 4
_ABOUT_THE_TEXTS = (400, 413, 422)


class TextsRefused(Problem):
    """The upstream does not take these texts, or so many at once."""


class Embedded(NamedTuple):
    vectors: list[list[float]]
    tokens: int
    """What the upstream counted, or an estimate if it gave no count."""


class _EmbeddingRow(Struct):
    embedding: list[float]
    index: int = 0


class _EmbeddingAnswer(Struct):
    data: list[_EmbeddingRow]
    usage: Any = None


async def embed(target: Target, headers: Headers, path: str, texts: Sequence[str]) -> Embedded:
    """`headers` are the client's, and `path` has its query. Raises `Problem` unless each text gets a vector."""
    # Half of a surrogate pair cannot be encoded.
    inputs = [text.encode(errors="replace").decode() for text in texts]
    body = json.encode({"model": target.route.model, "input": inputs})
    # The call may outlive its request.
    backend = target.detached or target.backend
    with closing(await backend.send("POST", path, merged(headers, [JSON]), [body])) as response:
        raw = await read_body(response)
    if response.status != 200:
        kind = TextsRefused if response.status in _ABOUT_THE_TEXTS else Problem
        raise kind(502, "embedding_failed", f"The upstream answered with status {response.status}.")
    try:
        answer = json.decode(raw, type=_EmbeddingAnswer)
    except DecodeError:
        answer = _EmbeddingAnswer([])
    vectors = [row.embedding for row in sorted(answer.data, key=lambda row: row.index)]
    if len(vectors) != len(texts) or not all(vectors):
        raise Problem(502, "embedding_failed", "The upstream's answer does not hold one vector for each text.")
    counted = as_count(as_object(answer.usage).get("prompt_tokens"))
    return Embedded(vectors, counted or len(body) // _BYTES_PER_TOKEN)
