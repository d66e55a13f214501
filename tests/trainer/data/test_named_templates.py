"""model.chatTemplate as a name or an address."""

import json
import shutil

import pytest
from transformers import AutoProcessor, AutoTokenizer, GenerationConfig

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.manifest import load_manifest
from finetune_api.reasons import Reason
from finetune_operator.manifests.volumes import volumes_and_mounts
from finetune_trainer.data.examples import IGNORED
from finetune_trainer.output.export.tokenizer_files import with_template
from finetune_trainer.output.identity import check_same_inputs
from finetune_trainer.output.origins import write_files
from finetune_trainer.output.record import read_record
from finetune_trainer.preparation.prepare import prepare
from finetune_trainer.preparation.records import open_prepared, read_preparation
from support import tokenizers
from support.chat_templates import STYLES
from support.commands import finetune
from support.data import DataJob, chat, marked, pairs, save_model_stub
from support.hub import files_of, hub  # noqa: F401
from support.images import save_vision_model
from support.runs import Killed, TinyJob, kill_at
from support.tokenizers import save_sentencepiece_tokenizer, save_tiny_tokenizer

REQUEST = "Write a response that appropriately completes the request.\n\n### Instruction:\n{instruction}\n\n"
PROMPT = "Below is an instruction that describes a task. " + REQUEST + "### Response:"
PROMPT_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    + REQUEST
    + "### Input:\n{input}\n\n### Response:"
)
ALPACA_ROWS = [
    {"instruction": "Name a pet.\n\nBe brief.", "input": "", "output": "the cat"},
    {"instruction": "Translate. ", "input": "le chien\n\nla poule\n", "output": "the dog\n"},
    {"instruction": "Count.", "input": " ", "output": " one"},
]
ALPACA = {"chatTemplate": "alpaca"}
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}[assistant] {% endif %}"
IN_TEMPLATE = "[user] Question 0<|im_end|>[assistant] «Answer 0<|im_end|>»"


def stanford_prompt(row):
    return (PROMPT_WITH_INPUT if row["input"] else PROMPT).format_map(row)


def use_sentencepiece(folder):
    (folder / "tokenizer.json").unlink()
    save_sentencepiece_tokenizer(folder)


@pytest.mark.parametrize("is_sentencepiece", [False, True])
def test_alpaca_gives_stanfords_tokens_and_labels(job, is_sentencepiece):
    if is_sentencepiece:
        use_sentencepiece(job.model)
    stock = AutoTokenizer.from_pretrained(job.model)

    for row, ((ids, labels),) in zip(ALPACA_ROWS, job.prepare(ALPACA_ROWS, model=ALPACA).train, strict=True):
        whole = stock.encode(stanford_prompt(row) + row["output"] + stock.eos_token)
        untrained = len(stock.encode(stanford_prompt(row)))
        assert ids.tolist() == whole
        assert labels.tolist() == [IGNORED] * untrained + whole[untrained:]


def test_alpacas_colon_never_merges_with_the_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizers, "WORDS", (*tokenizers.WORDS, ':"'))
    job, row = DataJob(tmp_path), {"instruction": "Quote.", "input": "", "output": '"So"'}
    stock = AutoTokenizer.from_pretrained(job.model)
    (((ids, labels),),) = job.prepare([row], model=ALPACA).train

    prompt, answer = stock.encode(stanford_prompt(row)), stock.encode('"So"<|im_end|>')
    assert stock.encode(stanford_prompt(row) + '"So"<|im_end|>') != prompt + answer
    assert (ids.tolist(), labels.tolist()) == (prompt + answer, [IGNORED] * len(prompt) + answer)


def test_alpaca_with_a_system_prompt_and_earlier_turns(job):
    row = {"system": "Be kind.", "history": [["A", "B"]], "instruction": "C", "input": "D", "output": "E"}

    assert marked(job.prepare([row], model=ALPACA)) == [
        "Be kind.\n\n### Instruction:\nA\n\n### Response:«B<|im_end|>»"
        "\n\n### Instruction:\nC\n\n### Input:\nD\n\n### Response:«E<|im_end|>»"
    ]
    assert job.refusal([chat("user: A", "tool: B", "assistant: C")], model=ALPACA).reason == Reason.DATASET_INVALID


def test_graders_and_sampling_get_alpacas_prompt_with_its_input(job):
    sections = {"training": {"objective": "grpo"}, "graders": [{"builtin": "exact-match"}]}

    assert marked(job.prepare(ALPACA_ROWS, model=ALPACA, **sections)) == list(map(stanford_prompt, ALPACA_ROWS))


def test_the_export_serves_alpacas_prompts_and_a_second_stage_trains_with_them(tmp_path):
    job = TinyJob.create(tmp_path, model=ALPACA, training={"maxSteps": 1})
    job.train()
    stock = AutoTokenizer.from_pretrained(job.output / "model")

    def served(**message):
        return stock.apply_chat_template([{"role": "user", **message}], add_generation_prompt=True, tokenize=False)

    plain, with_input, _ = ALPACA_ROWS
    assert served(content=plain["instruction"]) == stanford_prompt(plain)
    assert served(content=with_input["instruction"], input=with_input["input"]) == stanford_prompt(with_input)
    assert served(content="{instruction}\n\n### Input:\n{input}".format_map(with_input)) == stanford_prompt(with_input)
    second = DataJob(tmp_path / "second").prepare([with_input], model={"uri": str(job.output)})
    assert marked(second) == [f"{stanford_prompt(with_input)}«the dog\n<|im_end|>»"]


@pytest.mark.parametrize("sections", [{}, {"lora": {}}], ids=["full", "lora"])
def test_chatml_adds_the_tokens_that_a_model_lacks_and_the_export_stops_at_them(tmp_path, sections):
    job = TinyJob.create(tmp_path, model={"chatTemplate": "chatml"}, training={"maxSteps": 1}, **sections)
    use_sentencepiece(job.base)
    (ids, labels), *_ = open_prepared(job.planned()).train[0]
    job.train()

    stock, row = (
        AutoTokenizer.from_pretrained(job.output / "model"),
        json.loads((tmp_path / "rows.jsonl").read_text().split("\n")[0]),
    )
    messages = chat(f"user: {row['prompt']}", f"assistant: {row['completion']}")["messages"]
    (end,) = stock.encode("<|im_end|>", add_special_tokens=False)
    assert stock.apply_chat_template(messages, tokenize=False).startswith("<|im_start|>user\nWhat")
    assert stock.apply_chat_template(messages)["input_ids"] == ids.tolist()
    assert labels[labels != IGNORED][-1] == end
    assert end in GenerationConfig.from_pretrained(job.output / "model").eos_token_id


def test_every_kind_of_address_gives_the_template(job, hub):  # noqa: F811
    other = save_tiny_tokenizer(save_model_stub(job.folder / "other"), chat_template=TEMPLATE)
    (job.folder / "WINDOWS.JINJA").write_text(TEMPLATE + "\r\n", encoding="utf-16", newline="")
    (job.folder / "a.jinja").write_text(TEMPLATE, encoding="utf-8-sig")
    hub.push("a/b", files_of(job.model))
    hub.push("a/b", files_of(other) | {"more/t.jinja": TEMPLATE.encode()}, branch="v2")
    alone = save_tiny_tokenizer(job.folder / "alone", chat_template=TEMPLATE)
    hub.push("a/tokenizer", files_of(alone))
    local = (str(alone), str(other), str(job.folder / "WINDOWS.JINJA"), "pvc://data/other", "configmap://maps/a.jinja")

    for address in (*local, "hf://a/tokenizer", "hf://a/b@v2", "hf://a/b@v2/more/t.jinja"):
        assignment = job.assignment(pairs(1), model={"chatTemplate": address})
        prepare(assignment := assignment.model_copy(update={"config_maps": {"maps": str(job.folder)}}))
        assert marked(open_prepared(assignment)) == [IN_TEMPLATE], address
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]

    hub.push("a/b", files_of(job.model), branch="v2")
    assert marked(job.prepare(model={"chatTemplate": "hf://a/b@v2"})) == [IN_TEMPLATE]


def test_the_template_also_replaces_one_in_the_processors_config(tmp_path):
    base = save_vision_model(tmp_path, "gemma3")
    settings = json.loads((base / "processor_config.json").read_text()) | {"chat_template": "{{ 'old' }}"}
    (base / "processor_config.json").write_text(json.dumps(settings))

    write_files(with_template(files_of(base), TEMPLATE, is_only_template=True), base)

    assert AutoProcessor.from_pretrained(base).chat_template == TEMPLATE


def test_another_models_turn_marks_must_become_tokens(job):
    other = save_tiny_tokenizer(save_model_stub(job.folder / "other"), **STYLES["gemma"])
    model, tokens = {"chatTemplate": str(other)}, ["<start_of_turn>", "<end_of_turn>"]

    assert job.refusal(pairs(1), model=model).message.endswith(f"specialTokens: {json.dumps(tokens)}")
    assert marked(job.prepare(model=model | {"specialTokens": tokens}))[0].endswith("«Answer 0<end_of_turn>»\n")


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("vicuna", "give alpaca or chatml"),
        ("https://example.com/a.jinja", "https:// is not supported"),
        ("job://other", "job:// is not supported"),
        ("pvc://data/missing.jinja", "found no template"),
        ("pvc://data/model/tokenizer_config.json", "not a .jinja file"),
        ("pvc://data/empty.jinja", "holds no Jinja template"),
        ("pvc://data/quoted.jinja", "holds JSON"),
        ("pvc://data/long.jinja", "more than 49,152 characters"),
        ("pvc://data/bare", "has no chat template"),
    ],
)
def test_what_names_no_template_is_refused(job, value, words):
    (job.folder / "empty.jinja").touch()
    (job.folder / "quoted.jinja").write_text(json.dumps(TEMPLATE))
    (job.folder / "long.jinja").write_text(TEMPLATE * 1000)
    save_tiny_tokenizer(save_model_stub(job.folder / "bare"), chat_template=None)
    error = job.refusal(pairs(1), model={"chatTemplate": value})

    assert error.field == "spec.model.chatTemplate"
    assert words in error.message


@pytest.mark.parametrize(
    ("value", "kind"), [("pvc://t/a", "persistentVolumeClaim"), ("configmap://t/a.jinja", "configMap")]
)
def test_pods_mount_the_templates_volume(job, value, kind):
    def kinds(template):
        volumes, _ = volumes_and_mounts(job.assignment(model={"chatTemplate": template}).spec, "prepare")
        return {key for volume in volumes for key in volume}

    assert kind in kinds(value)
    assert kind not in kinds(value + TEMPLATE) | kinds("pvc://Not a name")


def prepare_to_resume(job):
    assignment, record = Assignment(name="job", spec=load_manifest(job.manifest).spec), read_record(job.output)
    prepare(assignment, record)
    check_same_inputs(job.output, record, assignment.spec, read_preparation(assignment))


def test_a_run_notices_an_edited_template_and_outlives_a_deleted_one(tmp_path):
    job = TinyJob.create(tmp_path, model={"chatTemplate": "t.jinja"}, checkpoint={"everySteps": 1})
    file = tmp_path / "t.jinja"
    file.write_text(TEMPLATE)
    assert load_manifest(job.manifest).spec.model.chat_template == str(file)
    assert "[assistant] " in finetune("check", "-f", job.manifest).out
    with pytest.raises(Killed):
        job.train(before=kill_at(4))  # The save of step 3 has waited for that of step 2.

    file.write_text(TEMPLATE + "{% if tools %}This changes no example.{% endif %}")
    with pytest.raises(JobError, match="with another chat template"):
        prepare_to_resume(job)

    file.unlink()
    shutil.rmtree(job.output / ".work")
    assert finetune("export", job.output, "--to", tmp_path / "step").code == 0
    prepare_to_resume(job)
    job.train()
    for folder in (tmp_path / "step", job.output / "model"):
        assert AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE
    assert [start["fromStep"] for start in job.record()["starts"]] == [0, 2]
