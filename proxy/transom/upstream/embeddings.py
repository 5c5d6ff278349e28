"""One call to an upstream's `/embeddings` route, in the shape that OpenAI, Ollama and llama.cpp share."""

from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from msgspec import DecodeError, Struct, json

from transom.errors import Problem
from transom.upstream.backend import JSON, Headers, Target, merged, read_body

_BYTES_PER_TOKEN = 4


class Embedded(NamedTuple):
    vectors: list[list[float]]
    tokens: int
    """What the upstream counted, or an estimate if it gave no count."""


class _EmbeddingRow(Struct):
    embedding: list[float]
    index: int = 0


class _EmbeddingUsage(Struct):
    prompt_tokens: int | None = None


class _EmbeddingAnswer(Struct):
    data: list[_EmbeddingRow]
    usage: _EmbeddingUsage | None = None


async def embed(target: Target, headers: Headers, query: str, texts: Sequence[str]) -> Embedded:
    """`headers` and `query` are the client's. Raises `Problem` unless each text gets a vector."""
    # Half of a surrogate pair cannot be encoded.
    inputs = [text.encode(errors="replace").decode() for text in texts]
    body = json.encode({"model": target.route.model, "input": inputs})
    # The call may outlive its request.
    backend = target.detached or target.backend
    with closing(await backend.send("POST", f"/embeddings{query}", merged(headers, [JSON]), [body])) as response:
        raw = await read_body(response)
    if response.status != 200:
        raise Problem(502, "embedding_failed", f"The upstream answered with status {response.status}.")
    try:
        answer = json.decode(raw, type=_EmbeddingAnswer)
    except DecodeError:
        answer = _EmbeddingAnswer([])
    vectors = [row.embedding for row in sorted(answer.data, key=lambda row: row.index)]
    if len(vectors) != len(texts) or not all(vectors):
        raise Problem(502, "embedding_failed", "The upstream's answer does not hold one vector for each text.")
    counted = answer.usage.prompt_tokens if answer.usage else None
    return Embedded(vectors, counted if counted and counted > 0 else len(body) // _BYTES_PER_TOKEN)
