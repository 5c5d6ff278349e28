"""A model that can use tools, such as SmolLM2-1.7B, asks Transom how much room it has."""

import re

import openai

from tests.harness.checks import OWN_TOOLS

# Unless it is given the form of the answer, SmolLM2 repeats the call until the bound on hidden rounds stops it.
ASK = 'Check how many tokens you have left. Once you know, answer in plain English: "I have N tokens left."'


def test_the_model_calls_get_context_remaining_and_the_client_sees_only_its_answer(serve, record_property):
    _, proxy = serve("LLAMA_TOOLS_MODEL", tools=True)
    with openai.OpenAI(base_url=f"{proxy}/v1", api_key="none", max_retries=0) as client:
        stream = client.chat.completions.create(
            model="local",
            messages=[{"role": "user", "content": ASK}],
            max_tokens=64,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            # With the server's penalty, the model leaves out a line break by which llama.cpp knows a call.
            extra_body={"repeat_penalty": 1},
        )
        chunks = list(stream)
    choices = [choice for chunk in chunks for choice in chunk.choices]
    answer = "".join(choice.delta.content or "" for choice in choices)
    record_property("figures", repr(answer))

    assert chunks[-1].usage.transom["rounds"] >= 2
    assert not any(choice.delta.tool_calls for choice in choices)
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["stop"]
    assert not any(name in answer for name in OWN_TOOLS)
    # The model can have this number only from the tool. The header's is an estimate, made at another moment.
    left = int(stream.response.headers["x-transom-tokens-left"])
    assert any(abs(int(number) - left) < 300 for number in re.findall(r"\d+", answer.replace(",", "")))
