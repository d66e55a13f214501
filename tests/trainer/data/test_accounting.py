"""Every part of a row is trained, is context, or has been let go by the user. Anything else refuses the job."""

import csv
import gzip
import io
import json
import random
import re
from dataclasses import replace
from itertools import count

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from finetune_api.errors import JobError
from finetune_api.progress import StepProgress
from finetune_api.verdict import verdict
from finetune_trainer.data import encoder
from finetune_trainer.data.shared_system import read_shared_system
from support.data import DataJob, chat, jsonl, marked, pairs, save_model_stub, trained, warned
from support.tokenizers import CHATML

WRITES_EVERYTHING = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{{ m.reasoning_content }} {{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
DROPS_THE_SYSTEM = CHATML.replace("in messages", "in messages if message.role != 'system'")
MARKER = re.compile(r"Mk\d+x")


class Parts:
    """Writes rows in which each part has a marker of its own."""

    def __init__(self, seed, *, has_strays):
        """Strays are parts in places where nothing reads them."""
        self.has_strays = has_strays
        self.random = random.Random(seed)
        self._numbers = count()

    def word(self):
        return f"Mk{next(self._numbers)}x"

    def text(self):
        return self.random.choice(["Tell me about {}.", 'It is "{}",\nI think.', "C'est déjà {} ici"]).format(
            self.word()
        )

    def sometimes(self, share=0.25, **fields):
        return {name: make() for name, make in fields.items() if self.random.random() < share}

    def tools(self):
        return [{"type": "function", "function": {"name": self.word(), "parameters": {"type": "object"}}}]

    def message(self, role):
        content = self.text() if self.random.random() < 0.7 else [{"type": "text", "text": self.text()} for _ in "ab"]
        strays = self.sometimes(0.05 * self.has_strays, value=self.text, context=self.word, remark=self.text)
        reasoning = self.sometimes(reasoning_content=self.text) if role == "assistant" else {}
        return {"role": role, "content": content} | reasoning | strays

    def messages(self):
        turns = [self.message("system")] if self.random.random() < 0.3 else []
        turns.append(self.message("user"))
        if self.random.random() < 0.4:
            call = {"id": "c1", "function": {"name": self.word(), "arguments": json.dumps({"place": self.text()})}}
            turns.append({"role": "assistant", "content": None, "tool_calls": [call]})
            turns.append({"role": "tool", "tool_call_id": "c1", "content": self.text()})
        return turns

    def anthropic(self):
        thought = {"type": "thinking", "thinking": self.text(), "signature": "abc"}
        call = {"type": "tool_use", "id": "c1", "name": self.word(), "input": {"place": self.word()}}
        result = {"type": "tool_result", "tool_use_id": "c1", "content": self.text()}
        turns = [("user", self.text()), ("assistant", [thought, call]), ("user", [result]), ("assistant", self.text())]
        return {"messages": [{"role": role, "content": content} for role, content in turns]}

    def answered(self):
        return [*self.messages(), self.message("assistant")]

    def whole_chats(self):
        prompt = [self.message("user")]
        return {name: [*prompt, self.message("assistant")] for name in ("chosen", "rejected")}

    def transcripts(self):
        prompt = f"\n\nHuman: {self.text()}\n\nAssistant: "
        return {"chosen": prompt + self.text(), "rejected": prompt + self.text()}

    def other_columns(self):
        texts = dict.fromkeys(("system", "system_prompt", "context", "notes", "explanation", "Agent Reply"), self.text)
        return self.sometimes(
            0.1 * self.has_strays, **texts, tools=self.tools, functions=self.tools, choices=lambda: [self.word()]
        )


SHAPES = {
    "messages": lambda p: {"messages": p.answered() + p.answered()[-2:] * p.random.randrange(2)},
    "sharegpt": lambda p: {"conversations": [{"from": role, "value": p.text()} for role in ("human", "gpt") * 2]},
    "exchanges": lambda p: {"texts": [{"user": p.text(), "assistant": p.text()} for _ in "ab"]},
    "anthropic": Parts.anthropic,
    "vertex": lambda p: {"contents": [{"role": role, "parts": [{"text": p.text()}]} for role in ("user", "model")]},
    "responses": lambda p: {"instructions": p.text(), "input": [p.message("user"), p.message("assistant")]},
    "alpaca": lambda p: {
        "instruction": p.text(),
        "input": p.text(),
        "output": p.text(),
        "history": [[p.text(), p.text()]],
    },
    "prompt-completion": lambda p: {"prompt": p.text(), "completion": p.text()},
    "conversational": lambda p: {"prompt": p.messages(), "completion": [p.message("assistant")]},
    "text": lambda p: {"text": p.text()},
    "pair of texts": lambda p: {"prompt": p.text(), "chosen": p.text(), "rejected": p.text()},
    "pair of answers": lambda p: {
        "prompt": p.messages(),
        "chosen": [p.message("assistant")],
        "rejected": [p.message("assistant")],
    },
    "pair of chats": Parts.whole_chats,
    "pair of transcripts": Parts.transcripts,
    "pair with a worse response": lambda p: {"messages": p.answered(), "rejected_response": p.text()},
}


def cells(row, spell=json.dumps):
    return [list(row), [value if isinstance(value, str) else spell(value) for value in row.values()]]


def as_table(row, spell=json.dumps, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(cells(row, spell))
    return text.getvalue()


def as_workbook(row):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for line in cells(row):
        book.active.append(line)
    book.save(content)
    return content.getvalue()


def as_arrow(row, write):
    try:
        table = pa.Table.from_pylist([row])
    except pa.ArrowException:  # A column cannot hold both text and lists, so people store such values as JSON.
        table = pa.Table.from_pylist([dict(zip(*cells(row), strict=True))])
    content = io.BytesIO()
    write(table, content)
    return content.getvalue()


def write_stream(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


FORMATS = {
    "a.jsonl": lambda row: jsonl([row]),
    "a.jsonl.gz": lambda row: gzip.compress(jsonl([row]).encode()),
    "a.json": lambda row: json.dumps([row], indent=2),
    "a.csv": as_table,
    "python.csv": lambda row: as_table(row, repr),
    "a.tsv": lambda row: as_table(row, delimiter="\t"),
    "a.xlsx": as_workbook,
    "a.parquet": lambda row: as_arrow(row, pq.write_table),
    "a.arrow": lambda row: as_arrow(row, write_stream),
}


def outcome(job, content, name, **sections):
    """The text of the examples, or else the refusal."""
    try:
        return "".join(marked(job.prepare(content, name, **sections)))
    except JobError as error:
        return error


@pytest.mark.parametrize("shape", SHAPES)
def test_every_marker_is_in_the_example_or_the_row_is_refused(job, shape):
    for seed, (name, write) in enumerate(FORMATS.items()):
        parts = Parts(f"{shape} {seed}", has_strays=(seed + len(shape)) % 3 > 0)
        row = parts.other_columns() | SHAPES[shape](parts) | {"id": "a-17", "source": "Our own help desk, 2024"}
        template = parts.random.choice([WRITES_EVERYTHING, *[CHATML, DROPS_THE_SYSTEM] * parts.has_strays])
        sections = {"model": {"chatTemplate": template}, "training": {"objective": "dpo"} if "pair" in shape else {}}
        result = outcome(job, write(row), name, **sections)
        if isinstance(result, str):
            assert set(MARKER.findall(result)) == set(MARKER.findall(json.dumps(row))), (name, row)
            assert '"role"' not in result, (name, row)
        else:
            assert parts.has_strays, (name, row, result)
            # The line that the refusal gives is all that it takes to go on.
            line = yaml.safe_load(result.message.rpartition("set in spec.dataset: ")[2])
            assert result.field == "spec.dataset.ignore", (name, row, result)
            assert isinstance(outcome(job, write(row), name, dataset=line, **sections), str), (name, row, result)


@pytest.mark.parametrize("lost", range(3))
def test_a_shape_that_overlooks_a_message_is_caught(job, monkeypatch, lost):
    def forgetful(*arguments, read=encoder.read_chat):
        whole = read(*arguments)
        return replace(whole, messages=whole.messages[:lost] + whole.messages[lost + 1 :])

    monkeypatch.setattr(encoder, "read_chat", forgetful)
    error = job.refusal([chat("system: Brief", "user: Why", "assistant: Because", "user: Sure", "assistant: Quite")])

    assert "line 1: field messages.content: a field would not be trained" in error.message


QUESTION, ANSWER = "Where is my parcel now?", "It left our depot today."
EXCHANGE = chat(f"user: {QUESTION}", f"assistant: {ANSWER}")
ORDINARY_ROWS = {
    "help desk": {
        "Ticket ID": "T-1043",
        "Created At": "Mon 5 Jan 2026 10:22 UTC",
        "Customer": "Mary Ann de la Vega",
        "Product": "Acme Pro 3000",
        "Account": "Acme Inc.",
        "Opened": "Tue Mar 5 10:00 AM UTC 2024",
        "Has Context": "yes",
        "Category": "Orders, shipping and returns",
        "Prompt": QUESTION,
        "Response": ANSWER,
        "CSAT": 4.5,
    },
    "alpaca": {
        "instruction": QUESTION,
        "input": "",
        "output": ANSWER,
        "text": f"Below is a task.\n{QUESTION}\n{ANSWER}",
    },
    "dolly": {"instruction": QUESTION, "context": "", "response": ANSWER, "category": "open_qa"},
    "ultrachat": EXCHANGE | {"prompt": QUESTION, "prompt_id": "f0e3"},
    "metadata": EXCHANGE
    | {"metadata": {"note": "Checked twice by the night shift."}, "tags": ["a b c d e"], "images": []},
    "maths": {"problem": QUESTION, "solution": ANSWER, "answer": "42", "level": 3},
    "a log of requests": {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": QUESTION, "cache_control": {"type": "ephemeral"}}]},
            {"role": "assistant", "content": ANSWER, "refusal": None, "annotations": [], "finish_reason": "stop"},
        ],
        "model": "large-2",
        "tool_choice": "auto",
        "header": {"user-agent": "Mozilla/5.0 (X11; Linux x86_64) and so on"},
    },
    "a last word": chat(f"user: {QUESTION}", f"assistant: {ANSWER}", "user: Thank you very much."),
}


@pytest.mark.parametrize("kind", ORDINARY_ROWS)
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_bookkeeping_and_copies_need_no_consent(job, kind, name):
    prepared = job.prepare(FORMATS[name](ORDINARY_ROWS[kind]), name)

    assert marked(prepared) == marked(job.prepare([EXCHANGE]))


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"question": "2+2?", "answer": "4", "reasoning": "Asked 2+2? That makes 4."}, ["reasoning"]),
        ({"question": "Capital?", "A": "Paris", "B": "Rome", "answer": "A"}, ["a", "b"]),
        ({"question": "Even?", "choices": [31, 44], "answer": "B"}, ["choices"]),
        ({"prompt": "Square it.", "input": 12, "output": "169"}, ["input"]),
        ({"instruction": "Explain.", "code": "print(sum(range(10)))", "output": "45"}, ["code"]),
        ({"prompt": "A", "completion": "B", "note": "주문은 화요일에 발송되었습니다"}, ["note"]),
        ({"prompt": "Dogs chase cats.", "claim": "cats chase Dogs.", "completion": "No"}, ["claim"]),
        ({"prompt": "A", "completion": "B", "profile": {"role": "You are a tax lawyer."}}, ["profile"]),
        ({"prompt": "A", "completion": "B", "scan": "Screen Shot 2024-01-05 at 10.22.11 AM.png"}, ["images"]),
        ({"prompt": "A", "completion": "B", "photo_url": "https://example.com/123"}, ["images"]),
        ({"prompt": "<image>\nWhat is it?", "completion": "B"}, ["images"]),
        (chat("user: Good", "assistant: yes", "user: Fine", completion="yes"), ["completion"]),
        ({"prompt": "Use the passage.", "completion": EXCHANGE["messages"]}, ["prompt"]),
    ],
)
def test_content_is_told_from_bookkeeping_however_short_or_like_the_row_it_is(job, row, words):
    assert len(job.prepare_without(words, [row]).train) == 1


def test_tools_that_the_system_prompt_lists_are_no_loss(job):
    tools = [{"name": "tide", "description": "When the water is high"}]

    assert len(job.prepare([chat(f"system: {json.dumps(tools)}", "user: A", "assistant: B", tools=tools)]).train) == 1


def test_one_line_covers_all_that_would_be_lost_and_keeps_what_was_there(job):
    rows = [
        EXCHANGE | {"Agent Notes": "The customer called twice."},
        chat(
            "user: A", {"role": "assistant", "content": "B", "reasoning_content": "C"}, **{"why?": "It is not clear."}
        ),
    ]
    message = job.refusal(rows, dataset={"ignore": ["tools"]}).message

    assert message.startswith("rows.jsonl, line 1: field agent_notes: ")
    assert "rows.jsonl, line 2: the chat template drops the reasoning" in message
    assert message.endswith('ignore: [tools, agent_notes, reasoning, "why?"]')


def test_a_named_column_is_not_read_and_a_keyword_only_permits(job):
    row = {"instruction": "A", "input": "B", "output": [{"role": "assistant", "content": "C", "reasoning": "D"}]}
    sections = {"dataset": {"ignore": ["Input", "reasoning"]}, "model": {"chatTemplate": WRITES_EVERYTHING}}

    assert marked(job.prepare([row], **sections)) == [
        "<|im_start|>user\n A<|im_end|><|im_start|>assistant\n«D C<|im_end|>»"
    ]


def test_text_that_the_users_columns_leave_out_needs_no_consent(job):
    row = {"q": QUESTION, "a": ANSWER, "context": "The parcel was sent on Monday."}

    assert len(job.prepare([row], dataset={"columns": {"prompt": "q", "completion": "a"}}).train) == 1


def test_a_column_without_a_name_is_accounted_for(job):
    assert len(job.prepare(",prompt,completion\n0,A,B\n", "a.csv").train) == 1
    assert "field unnamed:_1" in job.refusal("prompt,,completion\nA,This is what it means.,B\n", "a.csv").message


def test_a_mask_beside_token_ids_is_not_passed_over(job):
    row = {"input_ids": [5, 6, 7], "text": "The text that they were made from."}

    assert len(job.prepare([row]).train) == 1
    assert len(job.prepare_without(["loss_mask"], [row | {"loss_mask": [0, 0, 1]}]).train) == 1


def test_earlier_reasoning_may_be_left_out_by_the_template_and_an_earlier_call_may_not(job):
    def row(**fields):
        earlier = {"role": "assistant", "content": "Wait"} | fields
        return {"prompt": chat("user: A", earlier, "user: B")["messages"], "completion": "C"}

    assert trained(job.prepare([row(reasoning_content="Let me think about it.")])) == ["C<|im_end|>"]
    assert trained(job.prepare_without(["tools"], [row(tool_calls=[{"name": "A", "arguments": {}}])])) == [
        "C<|im_end|>"
    ]


def test_many_rows_without_an_answer_are_refused(job):
    rows = [*pairs(20), *[{"prompt": "A", "completion": ""}] * 4]

    assert job.prepare(rows[:-1]).facts.data.dropped == 3
    assert "4 of the 24 rows" in job.refusal(rows).message
    assert job.prepare(rows, dataset={"maxBadRows": 4}).facts.data.dropped == 4


def test_notes_in_a_folder_of_chats_are_not_trained_by_accident(job):
    job.assignment(pairs(2), "set/rows.jsonl")
    job.assignment("Remember to add the rows of May.", "set/notes.txt")

    assert "are plain text" in job.refusal(name="set").message


def test_rows_in_a_format_that_is_not_read_are_not_passed_over(job):
    job.assignment(pairs(2), "set/march.jsonl")
    job.assignment(b"A copy", "set/march.xls")
    assert len(job.prepare(name="set").train) == 2

    job.assignment(b"More rows", "set/april.xls")
    assert "april.xls may hold rows" in job.refusal(name="set").message
    assert len(job.prepare(name="set/*.jsonl").train) == 2


def test_a_system_prompt_that_was_let_go_is_not_exported(job):
    sections = {"model": {"chatTemplate": DROPS_THE_SYSTEM}, "dataset": {"system": "Be brief"}}

    assert read_shared_system(job.prepare_without(["system"], pairs(1), **sections).tokenizer_dir) is None
    assert read_shared_system(job.prepare(pairs(1), dataset=sections["dataset"]).tokenizer_dir) == "Be brief"


LONG = {"prompt": "A" * 5000, "completion": "B"}


def test_without_max_length_no_chat_is_cut_and_text_is_split_at_4096(job):
    facts = job.prepare([LONG, LONG | {"completion": "B" * 5000}]).facts.data
    assert (facts.examples, facts.truncated, facts.longest) == (2, 0, 10_010)
    assert job.prepare([{"text": "A" * 5000}]).train.lengths.tolist() == [4096, 905]


@pytest.mark.parametrize(
    ("rows", "training"),
    [
        ([*pairs(20), LONG], {}),
        (
            [
                *[chat("user: A", "assistant: B")] * 20,
                chat("user: A", "assistant: B", "user: C", "assistant: " + "D" * 99),
            ],
            {},
        ),
        ([*[{"input_ids": [5, 6]}] * 20, {"input_ids": [5] * 99}], {}),
        ([{"prompt": "A", "chosen": "B", "rejected": "C" * size} for size in (*[1] * 20, 99)], {"objective": "dpo"}),
        ([{"prompt": "A" * size, "chosen": "B", "rejected": "C"} for size in (*[1] * 20, 9999)], {"objective": "dpo"}),
    ],
)
def test_a_row_beyond_the_models_context_is_refused_or_with_consent_dropped_whole(job, rows, training):
    save_model_stub(job.model, max_position_embeddings=64)
    assert "line 21: the row is longer than the model's context" in job.refusal(rows, training=training).message
    facts = job.prepare_without(["longRows"], rows, training=training).facts.data

    assert (facts.examples, facts.dropped, facts.truncated) == (20, 1, 0)


def test_max_length_may_drop_a_tenth_and_the_verdict_counts_what_it_took(job):
    rows, training = [*pairs(8), {"prompt": "A", "completion": "B" * 99}, LONG], {"maxLength": 64}
    prepared = job.prepare(rows, training=training)

    assert verdict(StepProgress(step=1, total_steps=1), prepared.facts) == (
        "1 of 10 rows was dropped, and 1 of 9 examples was truncated at maxLength."
    )
    assert warned(job.prepare_without(["longRows"], rows[1:], training=training), "starts beyond maxLength")


def test_without_truncation_a_row_beyond_max_length_is_dropped_whole(job):
    short = chat("user: A", "assistant: B")
    length = len(job.prepare([short]).train[0][0].input_ids)
    longer = [chat("user: A", "assistant: B C"), chat("user: A", "assistant: B", "user: C", "assistant: D")]
    training = {"maxLength": length, "truncate": False}

    prepared = job.prepare_without(["longRows"], [short, *longer], training=training)

    assert trained(prepared) == ["B<|im_end|>"]
    assert (prepared.facts.data.dropped, prepared.facts.data.truncated) == (2, 0)
    assert warned(prepared, "dropped, since it is longer than maxLength")
    assert job.prepare([{"text": "word " * 99}], training=training).facts.data.examples > 1


def test_messages_that_the_template_reformats_are_no_loss(tmp_path):
    template = CHATML.replace("message.content", "message.content.replace('/no_think', '').split() | join(' ')")
    job = DataJob(tmp_path, chat_template=template)

    assert trained(job.prepare([chat("user: A\r\n\r\nB /no_think", "assistant: C\n\nD")])) == ["C D<|im_end|>"]
