"""Agents written on the Python libraries, run in the clients' environment: libraries.py NAME MODEL PROMPT...

Each takes its address and key from the environment, has one tool, and yields its answer to each prompt.
"""

import asyncio
import json
import sys
from pathlib import Path

SYSTEM = "You survey files."
SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}},
    "required": ["path"],
    "additionalProperties": False,
}
FUNCTION = {"name": "read", "description": "Read a file.", "parameters": SCHEMA, "strict": True}


def read(path: str) -> str:
    """Read a file."""
    return Path(path).read_text()


def _chat(ask, model, prompts):
    messages = [{"role": "system", "content": SYSTEM}]
    for prompt in prompts:
        messages.append({"role": "user", "content": prompt})
        while True:
            reply = ask(model=model, messages=messages, tools=[{"type": "function", "function": FUNCTION}])
            messages.append(message := reply.choices[0].message)
            if not message.tool_calls:
                break
            for call in message.tool_calls:
                result = read(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        yield message


async def openai_create(model, prompts):
    from openai import OpenAI

    for message in _chat(OpenAI().chat.completions.create, model, prompts):
        yield message.content


async def openai_stream(model, prompts):
    from openai import OpenAI

    client = OpenAI()

    def ask(**request):
        with client.chat.completions.stream(**request) as stream:
            return stream.get_final_completion()

    for message in _chat(ask, model, prompts):
        yield message.content


async def openai_parse(model, prompts):
    from openai import OpenAI
    from pydantic import BaseModel

    class Answer(BaseModel):
        answer: str

    client = OpenAI()

    def ask(**request):
        return client.chat.completions.parse(**request, response_format=Answer)

    for message in _chat(ask, model, prompts):
        yield json.dumps(message.parsed.model_dump())


async def openai_responses(model, prompts):
    from openai import OpenAI

    client, items, tools = OpenAI(), [], [{"type": "function", **FUNCTION}]
    for prompt in prompts:
        items.append({"role": "user", "content": prompt})
        while True:
            with client.responses.stream(model=model, instructions=SYSTEM, input=items, tools=tools) as stream:
                response = stream.get_final_response()
            items += response.output
            if not (calls := [item for item in response.output if item.type == "function_call"]):
                break
            for call in calls:
                result = read(**call.parsed_arguments)
                items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
        yield response.output_text


async def anthropic_stream(model, prompts):
    from anthropic import Anthropic

    client, messages = Anthropic(), []
    fixed = {"model": model, "max_tokens": 1000, "system": SYSTEM, "tools": [{"name": "read", "input_schema": SCHEMA}]}
    for prompt in prompts:
        messages.append({"role": "user", "content": prompt})
        while True:
            with client.messages.stream(**fixed, messages=messages) as stream:
                text, message = "".join(stream.text_stream), stream.get_final_message()
            messages.append({"role": "assistant", "content": message.content})
            if message.stop_reason != "tool_use":
                break
            calls = [block for block in message.content if block.type == "tool_use"]
            results = [{"type": "tool_result", "tool_use_id": call.id, "content": read(**call.input)} for call in calls]
            messages.append({"role": "user", "content": results})
        yield text


async def agents_default(model, prompts):
    from agents import Agent, Runner, function_tool

    agent, items = Agent("Surveyor", instructions=SYSTEM, model=model, tools=[function_tool(read)]), []
    for prompt in prompts:
        run = Runner.run_streamed(agent, [*items, {"role": "user", "content": prompt}], max_turns=100)
        async for _ in run.stream_events():
            pass
        items = run.to_input_list()
        yield run.final_output


def agents_chat(model, prompts):
    from agents import set_default_openai_api

    set_default_openai_api("chat_completions")
    return agents_default(model, prompts)


async def _pydantic_ai(model, prompts):
    from pydantic_ai import Agent

    async def watch(_, events):
        async for _ in events:
            pass

    agent, messages = Agent(model, instructions=SYSTEM, tools=[read]), []
    for prompt in prompts:
        run = await agent.run(prompt, message_history=messages, event_stream_handler=watch)
        messages = run.all_messages()
        yield run.output


def pydantic_ai_default(model, prompts):
    return _pydantic_ai(f"openai:{model}", prompts)


def pydantic_ai_chat(model, prompts):
    return _pydantic_ai(f"openai-chat:{model}", prompts)


async def langchain(model, prompts):
    from langchain.agents import create_agent

    agent, messages = create_agent(f"openai:{model}", tools=[read], system_prompt=SYSTEM), []
    for prompt in prompts:
        state = {"messages": [*messages, {"role": "user", "content": prompt}]}
        async for mode, value in agent.astream(state, stream_mode=["messages", "values"]):
            if mode == "values":
                messages = value["messages"]
        yield messages[-1].text


async def main(name, model, *prompts):
    async for answer in globals()[name](model, prompts):
        print(answer)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
