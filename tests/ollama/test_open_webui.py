"""Real Open WebUI, whose Ollama connection has Transom's address."""

from tests.clients.test_open_webui import open_webui, reply_to

from .server import MODEL

NUM_CTX = 1792


def test_three_rollovers(chat):
    settings = {"ENABLE_OLLAMA_API": "true", "OLLAMA_BASE_URL": chat.proxy.url, "ENABLE_OPENAI_API": "false"}
    history = []

    def say(text):
        history.append({"role": "user", "content": text})
        history.append(
            reply_to(page, {"model": f"{MODEL}:latest", "messages": history, "params": {"num_ctx": NUM_CTX}})
        )
        return history[-1]["content"]

    with open_webui(chat.home, settings) as page:
        page.timeout = 600
        chat.check_three_rollovers(say, NUM_CTX)
