"""One chat, in each provider's documented form, is trained like OpenAI's."""

import json

import pytest

from support.data import DataJob, chat, marked, trained, warned

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{{ '(' + m.reasoning_content + ')' if m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SYSTEM, QUESTION, THOUGHT, ANSWER = "You keep a library.", "Is Emma in?", "Look it up.", "It is on shelf 4."
SCHEMA = {"type": "object", "properties": {"title": {"type": "string"}}}
ARGUMENTS, RESULT = {"title": "Emma"}, {"shelf": 4}
NAMED = {"name": "find", "description": "Find a book"}
CALL = {"name": "find", "arguments": json.dumps(ARGUMENTS)}
OPENAI = chat(
    f"system: {SYSTEM}",
    f"user: {QUESTION}",
    {"role": "assistant", "reasoning_content": THOUGHT, "tool_calls": [{"id": "c", "function": CALL}]},
    {"role": "tool", "tool_call_id": "c", "content": json.dumps(RESULT)},
    f"assistant: {ANSWER}",
    tools=[{"type": "function", "function": NAMED | {"parameters": SCHEMA}}],
)
ROWS = {
    "anthropic": {
        "system": SYSTEM,
        "tools": [NAMED | {"input_schema": SCHEMA}],
        "messages": [
            {"role": "user", "content": QUESTION},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": THOUGHT, "signature": "abc"},
                    {"type": "tool_use", "id": "c", "name": "find", "input": ARGUMENTS},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": json.dumps(RESULT)}]},
            {"role": "assistant", "content": [{"type": "text", "text": ANSWER}]},
        ],
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": SYSTEM}],
        "toolConfig": {"tools": [{"toolSpec": NAMED | {"inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            {"role": "user", "content": [{"text": QUESTION}]},
            {
                "role": "assistant",
                "content": [
                    {"reasoningContent": {"reasoningText": {"text": THOUGHT}}},
                    {"toolUse": {"toolUseId": "c", "name": "find", "input": ARGUMENTS}},
                ],
            },
            {"role": "user", "content": [{"toolResult": {"toolUseId": "c", "content": [{"json": RESULT}]}}]},
            {"role": "assistant", "content": [{"text": ANSWER}]},
        ],
    },
    "vertex": {
        "systemInstruction": {"role": "system", "parts": [{"text": SYSTEM}]},
        "tools": [{"functionDeclarations": [NAMED | {"parameters": SCHEMA}]}],
        "contents": [
            {"role": "user", "parts": [{"text": QUESTION}]},
            {
                "role": "model",
                "parts": [{"text": THOUGHT, "thought": True}, {"functionCall": {"name": "find", "args": ARGUMENTS}}],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "find", "response": RESULT}}]},
            {"role": "model", "parts": [{"text": ANSWER}]},
        ],
    },
    "responses": {
        "instructions": SYSTEM,
        "tools": [{"type": "function", **NAMED, "parameters": SCHEMA}],
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
            {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": THOUGHT}]},
            {"type": "function_call", "call_id": "c", **CALL},
            {"type": "function_call_output", "call_id": "c", "output": json.dumps(RESULT)},
            {"role": "assistant", "content": [{"type": "output_text", "text": ANSWER, "annotations": []}]},
        ],
    },
    "ms-swift": {
        "tools": json.dumps(OPENAI["tools"]),
        "messages": [
            *OPENAI["messages"][:2],
            {"role": "assistant", "content": "", "reasoning_content": THOUGHT},
            {"role": "tool_call", "content": json.dumps({"name": "find", "arguments": ARGUMENTS})},
            {"role": "tool_response", "content": json.dumps(RESULT)},
            {"role": "assistant", "content": ANSWER},
        ],
    },
}


@pytest.fixture
def job(tmp_path):
    return DataJob(tmp_path, chat_template=TEMPLATE)


@pytest.mark.parametrize("provider", ROWS)
def test_a_chat_with_reasoning_and_a_call_gives_the_same_example(job, provider):
    expected = marked(job.prepare([OPENAI]))
    prepared = job.prepare([ROWS[provider]])

    assert marked(prepared) == expected
    assert trained(prepared) == [
        f'({THOUGHT}){{"name": "find", "arguments": {{"title": "Emma"}}}}<|im_end|>',
        f"{ANSWER}<|im_end|>",
    ]
    assert prepared.facts.data.warnings == []


@pytest.mark.parametrize(
    "row",
    [
        {"system": "S", "query": "C", "response": "D", "history": [["A", "B"]]},
        {"system": "S", "conversation": [{"human": "A", "assistant": "B"}, {"human": "C", "assistant": "D"}]},
    ],
)
def test_the_older_forms_of_ms_swift_keep_their_history(job, row):
    expected = marked(job.prepare([chat("system: S", "user: A", "assistant: B", "user: C", "assistant: D")]))

    assert marked(job.prepare([row])) == expected


@pytest.mark.parametrize(
    "answer",
    [
        {"content": "B", "mood": "glad"},
        {"content": [{"type": "text", "text": "B", "mood": "glad"}]},
        {"content": [{"text": "B", "mood": "glad"}]},
        {"tool_calls": [CALL | {"mood": "glad"}]},
    ],
)
def test_a_field_that_is_not_used_is_named_wherever_it_is(job, answer):
    assert warned(job.prepare([chat("user: A", {"role": "assistant"} | answer)]), "are not used: mood")


@pytest.mark.parametrize(
    "part", [{"image": {"format": "png"}}, {"fileData": {"fileUri": "a"}}, {"inlineData": {"a": 1}}]
)
def test_a_providers_picture_is_refused_and_never_passed_over(job, part):
    row = chat({"role": "user", "content": [part, {"text": "What is it?"}]}, "assistant: A cat")

    assert "messages[0].content[0]" in job.refusal([row], dataset={"maxBadRows": 9}).message
