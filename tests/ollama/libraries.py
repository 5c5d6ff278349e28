"""Chats through a library. It reads a message from each line, and writes each reply as a line of JSON.

It runs in the libraries' own environment: `libraries.py NAME MODEL OPTIONS`.
"""

import json
import sys


def ollama_package(model, options):
    import ollama

    history = []
    for line in sys.stdin:
        history.append({"role": "user", "content": line.strip()})
        history.append(ollama.chat(model, history, options=options).message)
        yield history[-1].content


def langchain(model, options):
    from langchain_core.messages import HumanMessage, SystemMessage
    from langchain_ollama import ChatOllama

    chat = ChatOllama(model=model, validate_model_on_init=True, **options)
    history = [SystemMessage("Be brief.")]
    for line in sys.stdin:
        history.append(HumanMessage(line.strip()))
        history.append(chat.invoke(history))
        yield history[-1].content


if __name__ == "__main__":
    name, model, options = sys.argv[1:]
    for reply in {"ollama": ollama_package, "langchain": langchain}[name](model, json.loads(options)):
        print(json.dumps(reply), flush=True)
