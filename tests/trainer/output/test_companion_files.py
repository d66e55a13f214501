"""An export has the base's config, tokenizer and other files byte for byte, but for what training has changed."""

import difflib
import json
import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import transformers
from hypothesis import given, settings, strategies
from transformers import AutoTokenizer, GenerationConfig
from upath import UPath

from finetune_api.errors import JobError
from finetune_trainer.data.sources.known_files import is_known
from finetune_trainer.data.sources.model_files import CONFIG
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.data.sources.model_identity import first_difference, identify
from finetune_trainer.output.export.companions import read_companion_files
from finetune_trainer.output.export.settings import tuned_config, with_value
from support.companions import companions_of
from support.data import DataJob
from support.hub import files_of
from support.tokenizers import CHATML, save_sentencepiece_tokenizer

OTHER_TEMPLATE = CHATML.replace("'\\n' + message.content", "':\\n' + message.content").replace("nt\\n", "nt:\\n")
VALUES = strategies.recursive(
    strategies.none() | strategies.integers() | strategies.text('a"\\{}:, é\n\ud800'),
    lambda inner: strategies.lists(inner, max_size=3) | strategies.dictionaries(strategies.text('k"}'), inner),
    max_leaves=6,
)


def changed_lines(before, after):
    lines = difflib.ndiff(before.decode().splitlines(), after.decode().splitlines())
    return [line for line in lines if line[0] in "+-"]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(strategies.dictionaries(strategies.text('ab"'), VALUES), VALUES, strategies.sampled_from([None, 2, "\t"]))
def test_an_edit_sets_one_value_and_a_file_that_has_it_stays_byte_for_byte(inner, value, indent):
    original = json.dumps({"first": [inner], "inner": inner | {"n": 1}}, indent=indent).encode()

    for key in ("a", "n"):
        edited = json.loads(with_value(original, ["inner", key], value))
        assert edited == {"first": [inner], "inner": inner | {"n": 1} | {key: value}}
    assert with_value(original, ["inner", "n"], 1) == original
    assert json.loads(with_value(b"{ }", ["a"], value)) == {"a": value}


def test_a_config_from_transformers_4_keeps_its_rope_and_changes_only_its_type_and_vocabulary():
    config = {
        "torch_dtype": "bfloat16",
        "text_config": {"rope_theta": 250000.0, "vocab_size": 100},
        "vision_config": {},
    }
    base = json.dumps(config, indent=4).replace("250000.0", "2.5e5").encode()

    assert tuned_config(base, in_fp32=False, base_size=100, resized_vocabulary=None) == base
    tuned = tuned_config(base, in_fp32=True, base_size=100, resized_vocabulary=102)
    assert json.loads(tuned) == json.loads(base.replace(b"bfloat16", b"float32").replace(b": 100", b": 102"))


def test_only_known_kinds_of_file_come_along_and_the_log_names_the_others(tmp_path, caplog):
    caplog.set_level("INFO", "finetune_trainer")
    job = DataJob(tmp_path, additional_special_tokens=["<mask>"])
    kept = {"preprocessor_config.json": b'{"a":1}', "LICENSE": b"x", "NOTICE.md": b"x", "own_tool_parser.py": b"#"}
    kept["processor_config.json"] = b'{"auto_map": {"AutoProcessor": "modeling_own.Own"}}'
    kept |= {"modeling_own.py": b"from .layers import Block\nTABLE = 'table.tsv'", "layers.py": b"#", "table.tsv": b"x"}
    private = ["customers.csv", "hf_token.txt", "invoice_parser.py", "license_key.txt", "processing_data.py"]
    private += ["upload.py", "vocab.xlsx"]
    kept["generation_config.json"] = b'{"eos_token_id": [0, 2], "_from_model_config": true}'
    left = ["README.md", "consolidated.safetensors", "pytorch_model.bin", "pytorch_model.bin.index.json", ".env"]
    left += private
    for name, content in (kept | dict.fromkeys(left, b"open('customers.csv')")).items():
        (job.model / name).write_bytes(content)
    companions, _, note = companions_of(job, lora={})

    weights_and_left = ("model.safetensors", *left)
    assert companions.tuned == {
        name: file for name, file in files_of(job.model).items() if name not in weights_and_left
    }
    assert note is None
    assert f"type is unknown: {', '.join(private)}" in caplog.text


def test_every_name_that_transformers_gives_to_a_tokenizers_file_is_known():
    sources = (file.read_text() for file in Path(transformers.__file__).parent.rglob("tokenization_*.py"))
    tables = [
        table for source in sources for table in re.findall(r"^VOCAB_FILES_NAMES = \{[^}]*", source, re.MULTILINE)
    ]
    names = {name for table in tables for name in re.findall(r': "([^"]+)"', table)}

    assert len(names) > 20
    assert [name for name in names if not is_known(name)] == []


def test_the_code_that_auto_map_names_comes_along_under_any_name(tmp_path):
    files = {
        "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["words.Words", null]}}',
        "words.py": "from .parts import (\n    splitting,\n)",
        "parts/__init__.py": "",
        "parts/splitting.py": "",
    }
    for name, content in (files | {"scripts/upload.py": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)

    assert read_companion_files(ModelFolder(_with_config(tmp_path), True), remote_code=True).keys() == {*files, CONFIG}


def _with_config(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_text("{}")
    return UPath(folder)


@pytest.mark.parametrize(("target", "is_taken"), [("blobs/0a", True), ("other/LICENSE", True), ("home/token", False)])
def test_a_link_in_a_base_cannot_put_another_file_into_the_export(tmp_path, target, is_taken):
    base = ModelFolder(_with_config(tmp_path / "snapshots/commit"), trust_code=False)
    (tmp_path / target).parent.mkdir()
    (tmp_path / target).write_text("text")
    (tmp_path / "snapshots/commit/LICENSE").symlink_to(tmp_path / target)

    with nullcontext() if is_taken else pytest.raises(JobError, match="'LICENSE' is a link"):
        assert read_companion_files(base, remote_code=False)["LICENSE"] == b"text"


@pytest.mark.parametrize(("name", "is_taken"), [("modeling_own.py", True), ("settings.py", False), ("key.json", False)])
def test_a_models_code_cannot_ask_for_a_link_to_any_file_of_the_readers(tmp_path, name, is_taken):
    folder = _with_config(tmp_path / "base")
    (folder / CONFIG).write_text('{"auto_map": {"AutoModel": "own.Own"}}')
    (folder / "own.py").write_text("import modeling_own, settings; open('key.json')")
    (tmp_path / name).write_text("text")
    (tmp_path / "base" / name).symlink_to(tmp_path / name)

    with nullcontext() if is_taken else pytest.raises(JobError, match=f"'{name}' is a link"):
        assert read_companion_files(ModelFolder(folder, trust_code=False), remote_code=False)[name] == b"text"


def test_a_copy_without_a_script_is_the_same_model_but_not_one_with_changed_or_added_code(tmp_path):
    def files(folder, *scripts, code=""):
        folder = _with_config(tmp_path / folder)
        for name in ("model.safetensors", "own.py", *scripts):
            (folder / name).write_text(code if name == "own.py" else "")
        return identify(ModelFolder(folder, trust_code=True), earlier={})

    stored = files("stored", "handler.py")
    assert first_difference(stored, files("copy")) is None
    assert first_difference(stored, files("changed", code="pass")) == "own.py"
    assert first_difference(stored, files("added", "layers.py")) == "layers.py"


def test_a_new_stop_token_is_added_to_the_bases_own(tmp_path):
    job = DataJob(tmp_path)
    base = json.dumps({"_from_model_config": True, "eos_token_id": 0, "temperature": 0.6}, indent=2).encode()
    (job.model / "generation_config.json").write_bytes(base)
    companions, _, note = companions_of(job, lora={})

    assert GenerationConfig.from_pretrained(tmp_path / "export").eos_token_id == [2, 0]
    assert not [line for line in changed_lines(base, companions.tuned["generation_config.json"]) if "temp" in line]
    assert "stop tokens" in note
    assert "output.merged" in note


@pytest.mark.parametrize("place", ["tokenizer_config.json", "chat_template.jinja", "chat_template.json", "named", None])
def test_a_template_of_the_jobs_own_replaces_the_bases_wherever_that_is(tmp_path, place):
    named = [{"name": name, "template": CHATML} for name in ("default", "tool_use")]
    job = DataJob(tmp_path, chat_template={"tokenizer_config.json": CHATML, "named": named}.get(place))
    if place in ("chat_template.jinja", "chat_template.json"):
        (job.model / place).write_text(CHATML if place.endswith("jinja") else json.dumps({"chat_template": CHATML}))
    unchanged, _, _ = companions_of(job)
    companions, tokenizer, note = companions_of(job, model={"chatTemplate": OTHER_TEMPLATE}, lora={})

    assert unchanged.changes_tokenizer == (place is None)
    assert tokenizer.chat_template == OTHER_TEMPLATE
    assert not [name for name, content in companions.tuned.items() if json.dumps(CHATML).encode() in content]
    assert companions.tuned["tokenizer.json"] == companions.of_base["tokenizer.json"]
    assert "chat template" in note


@pytest.mark.parametrize(
    "listed",
    [
        {},
        {"additional_special_tokens": ["<extra>"]},
        {"extra_special_tokens": ["<extra>"]},
        {"extra_special_tokens": {"image_token": "<extra>"}},
        {"added_tokens_decoder": {"0": {"content": "<|endoftext|>", "special": True}}},
        "sentencepiece",
    ],
    ids=str,
)
def test_added_tokens_have_their_trained_ids_in_every_form_of_tokenizer(tmp_path, listed):
    job = DataJob(tmp_path, **listed if isinstance(listed, dict) else {})
    if listed == "sentencepiece":
        (job.model / "tokenizer.json").unlink()
        save_sentencepiece_tokenizer(job.model)
    text = "the <intent>cat</intent> <extra>"
    companions, tokenizer, _ = companions_of(job, [{"text": text}], model={"specialTokens": ["<intent>", "</intent>"]})
    trained = AutoTokenizer.from_pretrained(next((job.output / ".work/examples").glob("*/tokenizer")))

    assert tokenizer.encode(text) == trained.encode(text)
    assert set(companions.special_tokens.values()) < set(tokenizer.encode(text))
    assert set(tokenizer.all_special_tokens) == set(trained.all_special_tokens)
    assert companions.tuned.get("tokenizer.model") == companions.of_base.get("tokenizer.model")
