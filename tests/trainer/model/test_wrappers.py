"""Language models that are published inside a multimodal wrapper."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from finetune_api.errors import JobError
from finetune_api.manifest import load_manifest
from finetune_api.reasons import Reason
from finetune_trainer.data.sources.model_parts import is_unused
from finetune_trainer.model.adaptation import find_adaptation
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.model.towers import absent_paths
from support.architectures import load_text_path, save_default_config, save_tiny_checkpoint
from support.data import DataJob, chat, marked, save_model_stub
from support.engines import Case
from support.exports import export_faults, tensors_in, token_job, train_for_logits
from support.stock import assert_matches_stock, random_rows, stock_step


@pytest.mark.slow
def test_a_wrapper_is_packed_and_split_by_context_and_matches_stock(tmp_path):
    save_tiny_checkpoint("mistral3", tmp_path)
    rows = random_rows([3, 40, 17], vocabulary=64)
    record = Case(tmp_path, rows, {"runtime": {"packing": "always"}}, {"contextParallel": 2}).train(2)

    assert_matches_stock(record.result(), stock_step(load_text_path(tmp_path).train(), rows))
    assert not [name for name in record.final if "vision" in name or "projector" in name]


@pytest.mark.slow
def test_an_adapter_has_the_wrappers_names_and_nothing_on_its_tower(tmp_path):
    save_tiny_checkpoint("qwen3_5", tmp_path / "base")
    job = token_job(tmp_path, "job", lora={"rank": 2}, output={"merged": True})

    assert export_faults(job, train_for_logits(job)) == []
    settings = json.loads((job.output / "model/adapter_config.json").read_text())
    assert all(name.startswith("base_model.model.model.language_model.layers.") for name in job.weights())
    assert all(name.startswith("model.language_model.layers.") for name in settings["target_modules"])
    assert settings["auto_mapping"]["base_model_class"] == "Qwen3_5ForConditionalGeneration"
    assert "base = Qwen3_5ForConditionalGeneration.from_pretrained" in (job.output / "model/README.md").read_text()
    base, merged = tensors_in(job.base), tensors_in(job.output / "merged")
    assert all(merged[name].equal(base[name]) for name in base if "visual" in name)


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_vl", "llama4", "voxtral"])
def test_the_plan_and_the_trainer_leave_out_the_same_tensors(tmp_path, model_type):
    save_tiny_checkpoint(model_type, tmp_path, lively=False)
    architecture = find_architecture(tmp_path, CAUSAL_LM, trust_remote_code=False)
    model = architecture.class_to_build.from_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")

    used = sum(tensor.numel() for name, tensor in stored.items() if not is_unused(name, multimodal=True))
    assert type(model) is getattr(transformers, architecture.config.architectures[0])
    assert sum(parameter.numel() for parameter in model.parameters()) == used < sum(t.numel() for t in stored.values())


@pytest.mark.parametrize("model_type", ["gemma3", "idefics3", "qwen3_5", "llama4", "qwen2_5_omni"])
def test_a_miniature_is_in_fp32_whatever_type_the_parts_were_published_in(tmp_path, model_type):
    save_default_config(model_type, tmp_path)
    architecture = find_architecture(tmp_path, CAUSAL_LM, trust_remote_code=False)
    architecture.config.dtype = architecture.config.get_text_config().dtype = torch.bfloat16
    with torch.device("meta"):
        model = architecture.build("eager")

    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


def test_a_tower_from_timm_needs_no_timm(tmp_path):
    save_default_config("fast_vlm", tmp_path)
    with torch.device("meta"):
        model = find_architecture(tmp_path, CAUSAL_LM, trust_remote_code=False).build("eager")

    assert "model.vision_tower" in absent_paths(model)


def test_a_checkpoint_of_the_language_model_alone_keeps_its_own_class(tmp_path):
    transformers.Qwen3_5Config(architectures=["Qwen3_5ForCausalLM"]).save_pretrained(tmp_path)

    architecture = find_architecture(tmp_path, CAUSAL_LM, trust_remote_code=False)
    assert (architecture.model_class.__name__, architecture.multimodal) == ("Qwen3_5ForCausalLM", False)


@pytest.mark.parametrize(("model_type", "words"), [("blip-2", "from text alone"), ("florence2", "neither a causal")])
def test_a_wrapper_that_cannot_train_on_text_is_refused_before_a_gpu_is_held(tmp_path, model_type, words):
    job = DataJob(tmp_path)
    save_model_stub(job.model, model_type=model_type)
    error = job.refusal([{"text": "A"}])

    assert (error.reason, words in error.message) == (Reason.MODEL_UNSUPPORTED, True)


def test_a_template_that_only_the_processor_has_is_the_one_that_is_trained(tmp_path):
    job = DataJob(tmp_path, chat_template=None)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    (job.model / "chat_template.json").write_text(json.dumps({"chat_template": template}))

    assert marked(job.prepare([chat("user: A", "assistant: B")])) == ["user: A<|im_end|>assistant: «B<|im_end|>»"]


@pytest.mark.slow
def test_a_head_that_rules_out_image_tokens_is_followed(tmp_path):
    save_tiny_checkpoint("chameleon", tmp_path)
    rows = random_rows([3, 20], vocabulary=64)

    assert_matches_stock(Case(tmp_path, rows).train(1).result(), stock_step(load_text_path(tmp_path).train(), rows))


@pytest.mark.slow
def test_an_adapter_loads_where_peft_would_rename_the_models_own_names(tmp_path):
    """This model's tower also knows only transformers' own attention."""
    save_tiny_checkpoint("deepseek_ocr2", tmp_path / "base")
    job = token_job(tmp_path, "job", lora={"rank": 2})

    assert export_faults(job, train_for_logits(job)) == []


@pytest.mark.slow
def test_a_layer_whose_adapter_peft_could_not_load_gets_none(tmp_path):
    save_tiny_checkpoint("inkling2_text", tmp_path / "base")
    job = token_job(tmp_path, "job", lora={"rank": 2})

    assert export_faults(job, train_for_logits(job)) == []
    with pytest.raises(JobError, match=r"could not load an adapter on \S+weight_proj"):
        job.variant("named", lora={"targetModules": ["weight_proj"]}).planned()


@pytest.mark.slow
def test_layers_that_share_a_weight_get_no_adapter_unless_the_run_began_with_one(tmp_path):
    save_tiny_checkpoint("zamba", tmp_path / "base")
    job = token_job(tmp_path, "job", lora={"rank": 2})

    def adapted(rules, **sections):
        spec = load_manifest(job.variant("other", **sections).manifest).spec
        return find_adaptation(spec, CAUSAL_LM, job.base, has_adapter=False, token_rules=rules).lora.target_modules

    assert export_faults(job, train_for_logits(job)) == []
    assert adapted(3) is None
    assert not [path for path in adapted(4, output={"merged": True}) if "shared_transf" in path]
    with pytest.raises(JobError, match=r"spec\.output\.merged: \S+shared_transf\S+ shares its weight"):
        adapted(3, output={"merged": True})
    with pytest.raises(JobError, match=r"spec\.lora\.targetModules: \S+shared_transf\S+ shares its weight"):
        adapted(4, lora={"targetModules": ["q_proj"]})
    job.variant("others", lora={"targetModules": ["in_proj"]}, output={"merged": True}).planned()
