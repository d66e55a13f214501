"""Long rows cost in proportion to what is kept, and a template cannot hold up or exhaust a pod."""

import mmap
import os
import re
import subprocess
import sys

import pytest

from finetune_api.outcome import Outcome
from finetune_api.reasons import Reason
from finetune_trainer.data import tokenizer
from finetune_trainer.data.chat import limits, spans
from finetune_trainer.data.chat.template import ChatTemplate
from support.chat_templates import STYLES
from support.data import DataJob, chat, marked, pairs, warned
from support.tokenizers import CHATML

PREPARE_POD_BYTES = 2**30


@pytest.mark.parametrize("style", ["chatml", "reasoning"])
def test_turns_beyond_max_length_are_never_rendered(tmp_path, monkeypatch, style):
    rendered = []
    render = ChatTemplate.render

    def counted(self, messages, *arguments, **options):
        rendered.append(len(messages))
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(ChatTemplate, "render", counted)
    job, turns = DataJob(tmp_path, **STYLES[style]), ["user: " + "A " * 20, "assistant: B"]
    prepared = job.prepare([chat(*turns * 1000)], training={"maxLength": 200})

    assert max(rendered) < 20
    assert warned(prepared, "maxLength")
    assert marked(prepared) == marked(job.prepare([chat(*turns * 5)], training={"maxLength": 200}))


@pytest.mark.parametrize("style", STYLES)
def test_a_long_chat_gives_the_examples_that_its_whole_history_would(tmp_path, monkeypatch, style):
    job = DataJob(tmp_path, **STYLES[style])
    turns = [turn for number in range(24) for turn in (f"user: Q{number}", f"assistant: A{number}")]
    rows = [chat(*turns), chat(*turns[:5], {"role": "assistant", "content": "No", "weight": 0}, *turns[6:])]
    if style != "distilled":  # That template has no system role, and does not refuse one either.
        rows.append(chat("system: Be brief", *turns))
    windowed = marked(job.prepare(rows))
    monkeypatch.setattr(spans, "WINDOW_MESSAGES", 1000)

    assert marked(job.prepare(rows, output={"uri": "pvc://data/other"})) == windowed


def test_a_template_that_numbers_its_turns_gets_the_whole_history(tmp_path):
    job = DataJob(tmp_path, chat_template=CHATML.replace("message.content", "loop.index ~ message.content"))
    (text,) = marked(job.prepare([chat(*["user: A", "assistant: B"] * 30)]))

    assert re.findall(r"«(\d+)B", text) == [str(number) for number in range(2, 61, 2)]


@pytest.mark.parametrize("role", ["user", "tool"])
def test_the_messages_that_are_rendered_grow_with_a_chat_and_not_with_its_square(job, monkeypatch, role):
    rendered = []
    render = ChatTemplate.render
    monkeypatch.setattr(
        ChatTemplate, "render", lambda *given, **options: rendered.extend(given[1]) or render(*given, **options)
    )
    prepared = job.prepare([chat("user: A", "assistant: B", *[f"{role}: A", "assistant: B"] * 499)])

    assert marked(prepared)[0].count("«B<|im_end|>»") == 500
    assert len(rendered) < 25 * 1000


def test_a_text_that_is_tokenized_in_pieces_has_the_ids_of_the_whole(job, monkeypatch):
    row = {"text": "What is the use of\n\nthe user and  to yes no é日本 " * 200}
    whole = job.prepare([row]).data_hash
    monkeypatch.setattr(tokenizer, "_PIECE_CHARACTERS", 100)

    assert job.prepare([row], output={"uri": "pvc://data/other"}).data_hash == whole


def prepare_in_a_process(job, rows, **sections):
    """The prepare pod's outcome, and the peak memory of its largest process in bytes."""
    assignment = job.assignment(rows, **sections).model_copy(update={"outcome_path": str(job.folder / "outcome")})
    # A forked child would inherit the test process's own peak, so a fresh interpreter starts the pod's command.
    script = (
        "import resource, subprocess, sys; subprocess.run([sys.executable, '-m', 'finetune_trainer', 'prepare']);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    environment = os.environ | {"FINETUNE_ASSIGNMENT": assignment.to_variable()}
    kibibytes = subprocess.check_output([sys.executable, "-c", script], env=environment).split()[-1]
    return Outcome.model_validate_json((job.folder / "outcome").read_text()), int(kibibytes) * 1024


@pytest.mark.slow
def test_the_largest_legal_rows_fit_the_prepare_pod(job):
    long = "yes and no " * 1_400_000
    job.assignment([{"text": long}], "set/text.jsonl")
    job.assignment([chat("user: A", f"assistant: {long}")], "set/chat.jsonl")
    outcome, peak = prepare_in_a_process(job, None, name="set/*", training={"maxLength": 4096})

    assert outcome.facts.data.rows == 2
    assert peak < PREPARE_POD_BYTES


LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"


def test_a_template_that_loops_is_refused(job, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SECONDS", 0.2)
    error = job.refusal(pairs(1), model={"chatTemplate": LOOP.replace("BODY", "") + CHATML})

    assert (error.reason, error.field) == (Reason.MODEL_UNSUPPORTED, "spec.model.chatTemplate")
    assert "runs for more than" in error.message


def test_memory_that_the_process_reserved_a_moment_ago_is_not_charged_to_the_template(monkeypatch):
    monkeypatch.setattr(limits, "_REMEASURE_SECONDS", 10**9)
    limits.within_limits(str)

    with mmap.mmap(-1, 2 * limits.MAX_BYTES):
        assert limits.within_limits(lambda: len(bytes(2**26))) == 2**26


@pytest.mark.slow
@pytest.mark.parametrize("explosion", ["{{ 'a' * 10 ** 10 }}", LOOP.replace("BODY", "{{ 'a' * 9999 ~ b }}")])
def test_a_template_that_explodes_is_refused_within_the_pods_memory(job, explosion):
    outcome, peak = prepare_in_a_process(job, pairs(1), model={"chatTemplate": explosion + CHATML})

    assert (outcome.failure.reason, "MiB of memory" in outcome.failure.message) == (Reason.MODEL_UNSUPPORTED, True)
    assert peak < PREPARE_POD_BYTES
