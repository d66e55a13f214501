"""`finetune init --from`: a recipe of axolotl or LLaMA-Factory becomes a manifest, and none of its keys is lost."""

import json
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from finetune_api.manifest import load_manifest
from finetune_cli.recipes import common
from finetune_cli.recipes.convert import TOOLS
from finetune_cli.recipes.manual import PAGE, updated_page
from finetune_trainer.data.row_warnings import RowNotes
from finetune_trainer.data.shapes.messages import read_messages
from support.commands import finetune

REPO = Path(__file__).parents[2]
CHATS = {"path": "team/chats", "type": "chat_template"}
AXOLOTL = {"base_model": "team/base", "datasets": [CHATS], "learning_rate": 1e-4}
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}
FACTORY = {"model_name_or_path": "team/base", "dataset": "rows"}
INDEX = {
    "rows": {"file_name": "rows.json"},
    "more": {"file_name": "more.json"},
    "hub": {"hf_hub_url": "team/faq", "subset": "en", "columns": {"prompt": "q", "response": "a"}},
    "pairs": {
        "file_name": "pairs.json",
        "ranking": True,
        "formatting": "sharegpt",
        "columns": {"messages": "turns", "chosen": "good", "rejected": "bad"},
    },
    "photos": {"file_name": "p.json", "formatting": "sharegpt", "columns": {"messages": "m", "images": "pictures"}},
    "drawn": {"file_name": "rows.json", "num_samples": 5},
    "two_parts": {"file_name": "rows.json", "columns": {"prompt": "q", "query": "hint", "response": "a"}},
    "odd_roles": {"file_name": "rows.json", "formatting": "sharegpt", "tags": {"user_tag": "gpt"}},
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(INDEX))


def convert(recipe, *options):
    Path("job.yaml").unlink(missing_ok=True)
    Path("recipe.yaml").write_bytes(recipe if isinstance(recipe, bytes) else yaml.safe_dump(recipe).encode())
    return finetune("init", "--from", "recipe.yaml", "-f", "job.yaml", *options)


def spec_of(recipe, *options):
    result = convert(recipe, *options)
    assert result.code == 0, result.err
    load_manifest(Path("job.yaml"))
    return yaml.safe_load(Path("job.yaml").read_text())["spec"]


def at(spec, path):
    for name in path.split("."):
        spec = spec.get(name) if spec else None
    return spec


def test_a_short_axolotl_recipe_gets_axolotls_defaults():
    assert spec_of(AXOLOTL) == {
        "model": {"uri": "hf://team/base"},
        "dataset": {"uri": "hf://datasets/team/chats", "columns": {"messages": "messages"}, "ignore": ["longRows"]},
        "output": {"uri": "./model-out"},
        "training": {"maxLength": 512, "truncate": False, "batchSize": 1, "learningRate": 1e-4}
        | {"epochs": 1, "warmupRatio": 0.03, "seed": 42},
    }


@pytest.mark.slow
def test_a_short_llama_factory_recipe_gets_the_defaults_of_transformers():
    from transformers import TrainingArguments as Stock

    spec = spec_of(FACTORY)

    assert spec["lora"] == {"rank": 8, "alpha": 16}
    assert spec["training"] == {
        "maxLength": 2048,
        "batchSize": Stock.per_device_train_batch_size,
        "learningRate": Stock.learning_rate,
        "schedule": Stock.lr_scheduler_type,
        "epochs": Stock.num_train_epochs,
        "warmupRatio": Stock.warmup_steps,
        "seed": Stock.seed,
    }


BATCH = {"micro_batch_size": 2, "gradient_accumulation_steps": 3, "sequence_len": 100}
DPO = {"rl": "dpo", "datasets": [CHATS | {"type": "chat_template.default"}]}
STOPPING = {"val_set_size": 0.1, "early_stopping_patience": 2, "eval_steps": 5, "save_steps": 5}


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        (AXOLOTL | BATCH, {"training.batchSize": 24}),
        (AXOLOTL | BATCH | {"context_parallel_size": 2}, {"training.batchSize": 12}),
        (AXOLOTL | BATCH | {"sample_packing": True}, {"training.tokensPerStep": 2400, "training.batchSize": None}),
        (AXOLOTL | {"batch_size": 6, "micro_batch_size": 2}, {"training.batchSize": 24}),
        (AXOLOTL | {"max_memory": {0: "20GiB"}, "device_map": {"": 0}}, {"training.batchSize": 4}),
        (AXOLOTL | LORA | {"lora_dropout": 0.1}, {"lora.dropout": 0.1}),
        (AXOLOTL | LORA | DPO | {"lora_dropout": 0.1}, {"lora.dropout": None}),
        (FACTORY | {"dataset": "pairs", "stage": "dpo", "lora_dropout": 0.1}, {"lora.dropout": None}),
        (FACTORY | {"dataset": "pairs", "stage": "rm", "lora_dropout": 0.1}, {"lora.dropout": 0.1}),
        (FACTORY | {"resize_vocab": True}, {"lora.trainModules": ["embed_tokens", "lm_head"]}),
        (FACTORY | {"add_tokens": "<a>"}, {"lora.trainModules": ["embed_tokens", "lm_head"]}),
        (FACTORY | {"add_tokens": "<a>", "additional_target": "norm"}, {"lora.trainModules": ["norm"]}),
        (FACTORY | {"model_name_or_path": "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B"}, {"lora.rank": 8}),
        (AXOLOTL | {"max_steps": 7, "num_epochs": 2}, {"training.maxSteps": 7, "training.epochs": None}),
        (AXOLOTL | {"warmup_steps": 1}, {"training.warmupSteps": 2}),
        (AXOLOTL | {"warmup_steps": 0.2}, {"training.warmupRatio": 0.2}),
        (AXOLOTL | {"warmup_ratio": 0.2, "lr_scheduler": "constant"}, {"training.warmupRatio": 0}),
        (AXOLOTL | {"excess_length_strategy": "truncate"}, {"training.truncate": True}),
        (
            AXOLOTL | {"train_on_inputs": True, "adam_beta2": 0.9},
            {"dataset.trainOn": "all", "training.adam.beta2": 0.9},
        ),
        (AXOLOTL | {"wandb_project": "a"}, {"pod.env": [{"name": "WANDB_PROJECT", "value": "a"}]}),
        (AXOLOTL | {"lora_r": 4}, {"lora": None}),
        (AXOLOTL | LORA | {"peft_use_rslora": True}, {"lora": {"rank": 4, "alpha": 16}}),
        (AXOLOTL | LORA | {"lora_target_modules": ["q_proj"]}, {"lora.targetModules": None}),
        (
            AXOLOTL | LORA | {"lora_target_linear": False, "lora_target_modules": r".*\.(q|v)_proj"},
            {"lora.targetPattern": r".*\.(q|v)_proj"},
        ),
        (AXOLOTL | LORA | {"adapter": "qlora", "load_in_4bit": True}, {"model.quantization": "nf4"}),
        (AXOLOTL | LORA | {"load_in_8bit": True, "load_in_4bit": False}, {"model.quantization": "int8"}),
        (FACTORY | {"quantization_bit": 8}, {"model.quantization": "int8"}),
        (AXOLOTL | STOPPING, {"output.select": "best", "training.earlyStoppingPatience": 2}),
        (AXOLOTL | {"chat_template": "qwen3"}, {"model.chatTemplate": "hf://Qwen/Qwen3-8B"}),
        (AXOLOTL | {"chat_template": "qwen3", "base_model": "Qwen/Qwen3-32B"}, {"model.chatTemplate": None}),
        (AXOLOTL | {"datasets": [CHATS | {"chat_template": "chatml"}]}, {"model.chatTemplate": "chatml"}),
        (AXOLOTL | {"chat_template_jinja": "{{ a }}\n# b: c"}, {"model.chatTemplate": "{{ a }}\n# b: c"}),
        (
            AXOLOTL | {"chat_template": "chatml", "datasets": [{"path": "a.json", "type": "alpaca"}]},
            {"model.chatTemplate": "alpaca", "dataset.uri": "./a.json", "dataset.columns": None},
        ),
        (
            AXOLOTL | {"datasets": [CHATS | {"revision": "v1", "data_files": "a.json", "split": "train[:5%]"}]},
            {"dataset.uri": "hf://datasets/team/chats@v1/a.json", "dataset.split": "train[:5%]"},
        ),
        (AXOLOTL | {"test_datasets": [CHATS | {"path": "t.json"}]}, {"dataset.evalUri": "./t.json"}),
        (
            AXOLOTL | {"rl": "ipo", "rl_beta": 0.3, "datasets": [CHATS | {"type": "chat_template.default"}]},
            {"training.objective": "dpo", "training.preference": {"loss": "ipo", "beta": 0.3}},
        ),
        (FACTORY | {"per_device_train_batch_size": 2, "neat_packing": True}, {"training.tokensPerStep": 8 * 2048}),
        (FACTORY | {"lora_rank": 5, "lora_target": "q_proj, v_proj"}, {"lora.alpha": 10}),
        (FACTORY | {"finetuning_type": "full", "mask_history": True}, {"lora": None, "dataset.trainOn": "last"}),
        (
            FACTORY | {"eval_dataset": "more"},
            {"dataset.evalUri": "./data/more.json", "dataset.uri": "./data/rows.json"},
        ),
        (
            FACTORY | {"dataset": "rows, hub"},
            {
                "dataset.mix": [
                    {"uri": "./data/rows.json"},
                    {"uri": "hf://datasets/team/faq", "subset": "en", "columns": {"prompt": "q", "completion": "a"}},
                ]
            },
        ),
        (
            FACTORY | {"dataset": "pairs", "stage": "dpo", "pref_loss": "simpo"},
            {
                "training.preference": {"beta": 0.1, "gamma": 0.5},
                "dataset.columns": {"prompt": "turns", "chosen": "good", "rejected": "bad"},
            },
        ),
        (
            FACTORY | {"dataset": "photos", "model_name_or_path": "Qwen/Qwen3-VL-4B-Instruct"},
            {"model.maxImagePixels": 768 * 768, "dataset.columns.images": "pictures"},
        ),
        (AXOLOTL | {"fp8": True}, {"runtime.precision": "fp8"}),
        (AXOLOTL | {"fp8": False}, {"runtime": None}),
    ],
)
def test_settings_keep_their_meaning(recipe, expected):
    spec = spec_of(recipe, "--gpus", 4)

    assert {path: at(spec, path) for path in expected} == expected


def test_only_the_unfrozen_parameters_escape_the_pattern():
    (pattern,) = spec_of(AXOLOTL | {"unfrozen_parameters": ["^lm_head.weight$", "model.layers.1[0-9].+mlp"]})[
        "training"
    ]["freeze"]
    names = ["lm_head.weight", "model.layers.12.mlp.up.weight", "model.layers.1.mlp.up.weight", "lm_head_weight"]

    assert [name for name in names if not re.fullmatch(pattern, name)] == names[:2]


@pytest.mark.parametrize(
    ("recipe", "key"),
    [
        (AXOLOTL | {"lerning_rate": 1}, "lerning_rate"),
        (AXOLOTL | {"unheard_of": None}, "unheard_of"),
        (AXOLOTL | {"datasets": [CHATS | {"colour": 1}]}, "datasets[0].colour"),
        (AXOLOTL | {"fsdp_config": {"colour": 1}}, "fsdp_config.colour"),
        (AXOLOTL | {"logging_steps": {"colour": 1}}, "logging_steps.colour"),
        (AXOLOTL | {"gradient_checkpointing_kwargs": {"colour": 1}}, "gradient_checkpointing_kwargs.colour"),
        (AXOLOTL | {"attn_implementation": "s2"}, "attn_implementation"),
        (
            AXOLOTL | {"deepspeed": {"zero_optimization": {"stage": 3, "offload_param": {"colour": 1}}}},
            "deepspeed.zero_optimization.offload_param.colour",
        ),
        (FACTORY | {"fsdp_config": {"colour": 1}}, "fsdp_config.colour"),
        (FACTORY | {"stage": "pt"}, "dataset_info.json:rows.columns"),
        (FACTORY | {"model_name_or_path": "deepseek-ai/DeepSeek-V3"}, "lora_target"),
        (AXOLOTL | LORA | {"base_model": "Qwen/Qwen1.5-MoE-A2.7B"}, "lora_target_linear"),
        (AXOLOTL | {"optimizer": "lion_8bit"}, "optimizer"),
        (AXOLOTL | {"lr_scheduler": "rex"}, "lr_scheduler"),
        (AXOLOTL | {"plugins": ["team.Plugin"]}, "plugins"),
        (AXOLOTL | {"num_epochs": True}, "num_epochs"),
        (AXOLOTL | {"learning_rate": float("nan")}, "learning_rate"),
        (AXOLOTL | {"seed": -1}, "seed"),
        (AXOLOTL | {"unfrozen_parameters": ["model.embed_tokens"]}, "unfrozen_parameters"),
        (AXOLOTL | {"val_set_size": 100}, "val_set_size"),
        (AXOLOTL | {"special_tokens": {"eos_token": "<end>"}}, "special_tokens.eos_token"),
        (AXOLOTL | {"model_config": {"output_router_logits": True}}, "model_config.output_router_logits"),
        (AXOLOTL | {"datasets": [CHATS, CHATS | {"type": "alpaca"}]}, "datasets[1].type"),
        (AXOLOTL | {"datasets": [CHATS, CHATS | {"chat_template": "chatml"}]}, "datasets[1].chat_template"),
        (AXOLOTL | {"datasets": [CHATS | {"roles": {"assistant": ["human"]}}]}, "datasets[0].roles.assistant"),
        (AXOLOTL | {"deepspeed": {"gradient_clipping": 0.3}}, "deepspeed.gradient_clipping"),
        (AXOLOTL | {"deepspeed": "mine.json"}, "deepspeed"),
        (AXOLOTL | STOPPING | {"eval_steps": None}, "early_stopping_patience"),
        (AXOLOTL | {"load_in_8bit": True}, "load_in_8bit"),
        (AXOLOTL | LORA | {"adapter": "qlora", "load_in_4bit": True, "load_in_8bit": True}, "load_in_8bit"),
        (AXOLOTL | LORA | {"load_in_8bit": True, "quantize_moe_experts": False}, "quantize_moe_experts"),
        (AXOLOTL | LORA | {"base_model": "ai21labs/Jamba-v0.1", "load_in_8bit": True}, "load_in_8bit"),
        (FACTORY | {"model_name_or_path": "Qwen/Qwen3-30B-A3B", "quantization_bit": 4}, "quantization_bit"),
        (AXOLOTL | LORA | {"peft_layers_to_transform": 0}, "peft_layers_to_transform"),
        (AXOLOTL | LORA | {"lora_target_linear": False}, "lora_target_modules"),
        (AXOLOTL | LORA | {"base_model": "google/gemma-3-4b-it", "processor_type": "AutoProcessor"}, "processor_type"),
        (FACTORY | {"stage": "kto"}, "stage"),
        (FACTORY | {"template": "vicuna"}, "template"),
        (FACTORY | {"quantization_bit": 3}, "quantization_bit"),
        (FACTORY | {"quantization_bit": 4, "fp8": True}, "fp8"),
        (FACTORY | {"dataset": "pairs", "stage": "dpo", "fp8": True}, "fp8"),
        (FACTORY | {"quantization_bit": 8, "quantization_method": "eetq"}, "quantization_method"),
        (FACTORY | {"freeze_vision_tower": False}, "freeze_vision_tower"),
        (FACTORY | {"dataset": "rows,absent"}, "dataset"),
        (FACTORY | {"dataset": "drawn"}, "dataset_info.json:drawn.num_samples"),
        (FACTORY | {"dataset": "two_parts"}, "dataset_info.json:two_parts.columns.query"),
        (FACTORY | {"dataset": "odd_roles"}, "dataset_info.json:odd_roles.tags.user_tag"),
    ],
)
def test_what_cannot_be_expressed_stops_the_conversion_until_the_user_goes_on(recipe, key):
    result = convert(recipe)

    assert result.code == 2
    assert f"cannot be expressed: {key}. " in result.err
    assert not Path("job.yaml").exists()
    spec_of(recipe, "--skip-unsupported")
    assert f"\n#   {key}" in Path("job.yaml").read_text()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", ["llama", "mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3", "glm4_moe"])
@pytest.mark.parametrize("targets", ["all", "o_proj", "gate_proj,up_proj,down_proj,w1,w2,w3"])
def test_lora_targets_are_refused_if_peft_would_extend_them_to_the_experts(model_type, targets):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(model_type, num_hidden_layers=4)
    config.save_pretrained("base")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
        linear = {name.split(".")[-1] for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
        names = linear - {"lm_head"} if targets == "all" else targets.split(",")
        adapted = get_peft_model(model, LoraConfig(target_modules=list(names)))
    adapts_experts = any(".experts." in name and "lora_" in name for name, _ in adapted.named_parameters())

    assert convert(FACTORY | {"model_name_or_path": "base", "lora_target": targets}).code == 2 * adapts_experts


@pytest.mark.parametrize(("recipe", "first_key"), [(AXOLOTL | LORA, "base_model"), (FACTORY, "model_name_or_path")])
@pytest.mark.parametrize("value", [None, -1.5, "text", [1, {"a": None}], {"a": [1]}])
def test_every_known_key_is_reported_whatever_its_value(recipe, first_key, value):
    keys = [key for rule in TOOLS[first_key][1] for key in rule.keys.split()]

    result = convert(dict.fromkeys(keys, value) | recipe)

    assert result.code in (0, 2)
    assert set(keys) <= set(re.findall(r"^  (\w+)", result.out, re.MULTILINE))


@pytest.mark.parametrize("recipe", [AXOLOTL | LORA | {"load_in_8bit": True}, FACTORY | {"quantization_bit": 8}])
def test_an_8_bit_base_comes_with_a_remark_on_the_activations(recipe):
    assert "but the activations are not" in " ".join(convert(recipe).out.split())


def test_a_recipe_reads_alike_however_it_was_saved():
    recipe = AXOLOTL | {"sample_packing": True, "sequence_len": 64}
    typed = "learning_rate: 9\nwandb_project:\n" + yaml.safe_dump(
        recipe | {"learning_rate": "1e-4", "sample_packing": "true", "sequence_len": "64"}
    )
    expected = spec_of(recipe)

    assert spec_of(json.dumps(recipe, indent="\t").encode("utf-16")) == expected
    assert spec_of(typed.replace("\n", "\r\n").encode("utf-8-sig")) == expected
    assert "learning_rate on line 1" in convert(typed.encode()).out


def test_a_recipes_text_stays_text_and_its_credentials_are_not_repeated():
    recipe = FACTORY | {"a\nspec: \x1b[2J": "b\u2028kind: Pod", "hf_hub_token": "hf_private", "my_api_key": "private"}

    assert spec_of(recipe, "--skip-unsupported") == spec_of(FACTORY)
    shown = convert(recipe).err + convert(recipe, "--skip-unsupported").out + Path("job.yaml").read_text()
    assert not re.search("private|\x1b|\u2028|a\nspec", shown)


def test_paths_lead_to_the_same_files_from_anywhere(tmp_path, monkeypatch):
    for name in ("examples", "jobs"):
        Path(name).mkdir()
    Path("examples/My Run.yaml").write_text(yaml.safe_dump(FACTORY))
    monkeypatch.chdir("jobs")

    assert finetune("init", "--from", "../examples/My Run.yaml", "-f", "a.yaml", "--output-uri", "pvc://a/b").code == 0

    manifest = load_manifest(Path("a.yaml"))
    assert (manifest.name, manifest.spec.output.uri) == ("my-run", "pvc://a/b")
    assert manifest.spec.dataset.uri == str(tmp_path / "data/rows.json")


def test_no_file_is_overwritten_and_the_gpus_must_suit_the_recipe():
    assert "multiple of" in convert(AXOLOTL | {"context_parallel_size": 2}, "--gpus", 3).err
    before = Path("recipe.yaml").read_text()

    assert finetune("init", "--from", "recipe.yaml", "-f", "recipe.yaml").code == 2
    assert Path("recipe.yaml").read_text() == before


def test_the_roles_that_are_said_to_be_detected_are():
    for role, names in common.ROLES.items():
        for name in names:
            assert read_messages([{"from": name, "value": "A"}], "turns", RowNotes())[0]["role"] == role


def test_the_manual_lists_the_current_tables():
    page = (REPO / PAGE).read_text(encoding="utf-8")

    assert page == updated_page(page), "run `make generate`"


def test_it_needs_none_of_the_trainers_packages_and_prints_only_the_manifest_on_standard_output():
    Path("recipe.yaml").write_text(yaml.safe_dump(FACTORY))
    hiding = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'numpy', 'huggingface_hub']))"
    program = f"{hiding}; from finetune_cli.main import main; main(['init', '--from', 'recipe.yaml'])"

    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout

    assert yaml.safe_load(printed)["spec"] == spec_of(FACTORY)


@pytest.mark.slow
def test_a_converted_recipe_runs(monkeypatch, forked_ranks):
    from support.runs import TinyJob

    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    model = str(TinyJob.create(Path.cwd()).base)
    rows = [{"instruction": f"Add {n}", "input": "and 1" * (n % 2), "output": str(n + 1)} for n in range(8)]
    Path("rows.json").write_text(json.dumps(rows))
    datasets = [{"path": "rows.json", "type": "alpaca"}]
    spec_of(AXOLOTL | LORA | {"base_model": model, "datasets": datasets, "micro_batch_size": 2}, "--gpus", 2)

    result = finetune("run", "-f", "job.yaml")

    assert result.code == 0, result.err
    assert json.loads(Path("model-out/model/adapter_config.json").read_text())["r"] == 4
    steps = [json.loads(line)["step"] for line in Path("model-out/metrics.jsonl").read_text().splitlines()]
    assert max(steps) == 2
