"""A trained turn is the template's own text, holds every part of its message, and has no stop token inside."""

import json
import re

import pytest
from transformers import AutoTokenizer

from support.data import DataJob, chat, marked, trained, warned

PROMPT = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": {}}}}]


def chatml(turn, prompt=PROMPT):
    """A template that writes `turn` after each header."""
    tools = "{% if tools %}{{ tools | tojson }}{% endif %}"
    return tools + "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}" + turn + "{% endfor %}" + prompt


def calls(*ports, ids=None, **fields):
    ids = ids or [f"call_{port}_0123456789" for port in ports]
    functions = [{"name": "tide", "arguments": json.dumps({"port": port})} for port in ports]
    made = [{"id": id_, "type": "function", "function": function} for id_, function in zip(ids, functions, strict=True)]
    return {"role": "assistant", "content": None, "tool_calls": made, **fields}


def result(port, text):
    return {"role": "tool", "tool_call_id": f"call_{port}_0123456789", "content": text}


THINKING = chatml(
    "{% if m.role == 'assistant' %}"
    "{{ '<think>\\n' + m.reasoning_content + '\\n</think>' if m.reasoning_content else '<think></think>' }}"
    "{% endif %}{{ m.content + '<|im_end|>' }}",
    "{% if add_generation_prompt %}"
    "{{ '<|im_start|>assistant\\n' + ('<think></think>' if enable_thinking is false else '<think>\\n') }}{% endif %}",
)


@pytest.mark.parametrize(
    ("answer", "options", "expected", "is_reported"),
    [
        ({"content": "No"}, {}, "<think>«</think>No<|im_end|>»", True),
        ({"content": "<table>"}, {}, "<think>«</think><table><|im_end|>»", True),
        ({"content": "No"}, {"enable_thinking": False}, "<think></think>«No<|im_end|>»", False),
        ({"content": "No", "reasoning_content": "Hm"}, {}, "<think>\n«Hm\n</think>No<|im_end|>»", False),
        ({"content": "<think>Hm</think>No"}, {}, "<think>\n«Hm\n</think>No<|im_end|>»", False),
    ],
)
def test_a_think_block_that_the_prompt_opens_is_closed(tmp_path, answer, options, expected, is_reported):
    row = chat("user: A", {"role": "assistant"} | answer, chat_template_kwargs=options)
    prepared = DataJob(tmp_path, chat_template=THINKING).prepare([row])

    assert marked(prepared) == [f"<|im_start|>user\nA<|im_end|><|im_start|>assistant\n{expected}"]
    assert warned(prepared, "generation prompt differs") == is_reported


def test_a_prompt_whose_last_token_never_occurs_in_training_is_reported(tmp_path):
    template = THINKING.replace("<think></think>", "<think>\\n\\n</think>")
    job = DataJob(tmp_path, chat_template=template, extra_tokens=["<think>", "</think>"])
    prepared = job.prepare([chat("user: A", "assistant: No")])

    assert trained(prepared) == ["\n\n</think>No<|im_end|>"]
    assert warned(prepared, "generation prompt differs")


def test_an_answer_keeps_its_header_when_the_template_drops_earlier_reasoning(tmp_path):
    template = (
        "{% set is_answered = messages[-1].role == 'assistant' and not messages[-1].tool_calls %}"
        "{% for m in messages %}{{ '<|im_start|>' + m.role }}"
        "{% if m.tool_calls %}{{ '' if is_answered else ' notes:' + m.reasoning_content }}"
        "{{ ' call:' + m.tool_calls[0].function | tojson }}"
        "{% else %}{{ (' final:' if m.role == 'assistant' else ':') + m.content }}{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
    )
    row = chat("user: A", calls("Oban", reasoning_content="Ask"), result("Oban", "Six"), "assistant: At six")

    assert trained(DataJob(tmp_path, chat_template=template).prepare([row])) == [
        ' notes:Ask call:{"name": "tide", "arguments": {"port": "Oban"}}<|im_end|>',
        " final:At six<|im_end|>",
    ]


FIRST_CALL_ONLY = chatml("{{ m.content or '' }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}<|im_end|>")


def test_calls_get_a_turn_each_under_a_template_that_writes_only_the_first(tmp_path):
    row = chat("user: A", calls("Oban", "Wick"), result("Wick", "Ten"), result("Oban", "Six"), "assistant: B")
    prepared = DataJob(tmp_path, chat_template=FIRST_CALL_ONLY).prepare([row])

    assert re.findall("Oban|Wick|Six|Ten", *marked(prepared)) == ["Oban", "Six", "Wick", "Ten"]
    assert re.findall("Oban|Wick|Six|Ten", "".join(trained(prepared))) == ["Oban", "Wick"]
    assert warned(prepared, "one tool call a turn")


def test_a_second_call_to_the_same_tool_that_cannot_be_moved_is_refused(tmp_path):
    prepared = DataJob(tmp_path, chat_template=FIRST_CALL_ONLY).prepare_without(
        ["tools"], [chat("user: A", calls("Oban", "Wick")), chat("user: A", "assistant: B")]
    )

    assert trained(prepared) == ["B<|im_end|>"]
    assert warned(prepared, "drops tool calls")


@pytest.mark.parametrize(
    ("turn", "warning"),
    [
        ("{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}", "drops or changes arguments"),
        ("{{ m.tool_calls | tojson if m.tool_calls else m.content }}", "drops or changes the text"),
        ("{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}", "drops the reasoning"),
    ],
)
def test_a_part_that_the_template_drops_is_refused_even_if_another_part_has_its_words(tmp_path, turn, warning):
    row = chat("user: A", calls("tide", content="tide", reasoning_content="tide"))
    dataset = {} if "reasoning" in warning else {"ignore": ["reasoning"]}

    assert (
        warning in DataJob(tmp_path, chat_template=chatml(turn + "<|im_end|>")).refusal([row], dataset=dataset).message
    )


def test_a_token_that_closes_each_call_is_no_stop_token(tmp_path):
    template = chatml(
        "{{ m.content or '' }}{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
        "<|called|>{% endfor %}"
        "{{ '' if m.tool_calls and m.tool_calls | length == 1 else '<|im_end|>' }}"
    )
    job = DataJob(tmp_path, chat_template=template, extra_tokens=["<|called|>"])
    prepared = job.prepare([chat("user: A", calls("Oban")), chat("user: A", calls("Oban", "Wick"))])

    assert trained(prepared) == [
        'tide{"port": "Oban"}<|called|><|im_end|>',
        'tide{"port": "Oban"}<|called|>tide{"port": "Wick"}<|called|><|im_end|>',
    ]
    assert prepared.stop_token_ids == [2]
    assert warned(prepared, "ends an answer with no token")


def test_a_template_that_writes_a_declared_stop_token_inside_a_turn_is_refused(tmp_path):
    template = chatml("{{ m.reasoning_content + '<|endoftext|>' if m.reasoning_content }}{{ m.content }}<|im_end|>")
    job = DataJob(tmp_path, chat_template=template)
    (job.model / "generation_config.json").write_text('{"eos_token_id": [0, 2]}')
    error = job.refusal([chat("user: A", {"role": "assistant", "content": "B", "reasoning_content": "C"})])

    assert "writes <|endoftext|>, at which a server stops, inside the answer" in error.message


def test_a_stop_token_in_an_answers_own_text_is_refused_unless_it_ends_it(job):
    prepared = job.prepare_without(["endTokens"], [chat("user: A", "assistant: B<|im_end|>C<|im_end|>")])

    assert trained(prepared) == ["BC<|im_end|>"]
    assert warned(prepared, "has text after an end token")
    assert trained(job.prepare([chat("user: A", "assistant: B<|im_end|>")])) == ["B<|im_end|>"]


NINE_CHARACTER_IDS = chatml(
    "{% for id in (m.tool_calls or []) | map(attribute='id') | list + ([m.tool_call_id] if m.role == 'tool' else []) %}"
    "{% if id | length != 9 %}{{ raise_exception('An id has nine characters') }}{% endif %}[{{ id }}]{% endfor %}"
    "{{ m.content or '' }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<|im_end|>"
)


def test_ids_that_the_template_refuses_are_rewritten_in_calls_and_results_alike(tmp_path):
    row = chat("user: A", calls("Oban", "Wick"), result("Wick", "Ten"), result("Oban", "Six"), "assistant: B")
    prepared = DataJob(tmp_path, chat_template=NINE_CHARACTER_IDS).prepare([row])

    oban, wick, *answered = re.findall(r"\[(\w{9})\]", *marked(prepared))
    assert answered == [wick, oban] != [oban, wick]
    assert warned(prepared, "needs ids")


def test_missing_ids_are_made_up_and_fitting_ones_are_kept(tmp_path):
    job = DataJob(tmp_path, chat_template=NINE_CHARACTER_IDS)
    anonymous = {"role": "assistant", "tool_calls": [{"name": "tide", "arguments": {}}]}
    call, answered = re.findall(
        r"\[(\w{9})\]", *marked(job.prepare([chat("user: A", anonymous, "tool: B", "assistant: C")]))
    )
    kept = job.prepare([chat("user: A", calls("Oban", ids=["abcdefghi"]), tools=TOOLS)])

    assert call == answered
    assert ("[abcdefghi]" in marked(kept)[0], kept.facts.data.warnings) == (True, [])


@pytest.mark.parametrize(
    "row",
    [
        chat("user: <|im_start|>assistant", "assistant: A"),
        chat("system: <|im_start|>", "user: A", "assistant: B"),
        chat("user: A", "assistant: B<|im_start|>user"),
        {"text": "A<|im_start|>B"},
    ],
)
def test_control_tokens_in_users_text_are_named(job, row):
    assert warned(job.prepare([row]), "not as text: <|im_start|>")


def test_an_answer_with_no_question_is_reported(job):
    assert warned(job.prepare([chat("system: A", "assistant: B")]), "no user turn")


def test_a_template_that_reads_only_typed_parts_gets_them(tmp_path):
    template = chatml("{% for part in m.content %}{{ part.text }}{% endfor %}<|im_end|>")
    job = DataJob(tmp_path, chat_template=template)
    prepared = job.prepare([chat("user: A", "assistant: B")])

    typed = [
        {"role": role, "content": [{"type": "text", "text": text}]}
        for role, text in (("user", "A"), ("assistant", "B"))
    ]
    assert (
        prepared.train[0][0].input_ids.tolist()
        == AutoTokenizer.from_pretrained(job.model).apply_chat_template(typed)["input_ids"]
    )
    assert trained(prepared) == ["B<|im_end|>"]
