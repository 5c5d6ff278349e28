"""The LiteLLM proxy with Transom in it, and a callback that writes down what LiteLLM meters. For `uvicorn`."""

import json
import os

import litellm
from litellm.integrations.custom_logger import CustomLogger
from litellm.proxy.proxy_server import app

import transom


class Meter(CustomLogger):
    async def async_log_success_event(self, kwargs, response_obj, start_time, end_time):
        logged = kwargs["standard_logging_object"]
        with open("metered.jsonl", "a") as file:
            print(json.dumps([logged["model_group"], logged["prompt_tokens"], logged["completion_tokens"]]), file=file)


litellm.callbacks.append(Meter())
if window := os.environ.get("CONTEXT_WINDOW"):
    app.add_middleware(transom.TransomMiddleware, context_window=int(window), store="transom.db")
