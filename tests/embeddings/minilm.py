"""all-MiniLM-L6-v2 behind an `/embeddings` route on the loopback: `python -m tests.embeddings.minilm PORT`."""

import sys
from functools import cache

import numpy
import onnxruntime
import uvicorn
from huggingface_hub import hf_hub_download
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


@cache
def model():
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    return tokenizer, onnxruntime.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"), options)


@cache
def embed(text):
    """The mean of the tokens' vectors, and the number of tokens."""
    tokenizer, session = model()
    ids = numpy.array([tokenizer.encode(text).ids])
    inputs = {"input_ids": ids, "attention_mask": numpy.ones_like(ids), "token_type_ids": numpy.zeros_like(ids)}
    return session.run(None, inputs)[0][0].mean(axis=0), ids.size


async def embeddings(request):
    embedded = [embed(text) for text in (await request.json())["input"]]
    data = [{"index": n, "embedding": vector.tolist()} for n, (vector, _) in enumerate(embedded)]
    return JSONResponse({"data": data, "usage": {"prompt_tokens": sum(tokens for _, tokens in embedded)}})


def app():
    model()
    return Starlette(routes=[Route("/v1/embeddings", embeddings, methods=["POST"])])


if __name__ == "__main__":
    uvicorn.run(app(), host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
