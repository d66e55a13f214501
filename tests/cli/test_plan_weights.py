"""`finetune plan` counts the weights that a job trains, and the context that its overrides give."""

import json

import pytest
import yaml

from finetune_api.assignment import Assignment
from finetune_api.manifest import load_manifest
from finetune_trainer.preparation.prepare import prepare
from support.commands import finetune
from support.models import tiny_model
from support.placement import gpu_nodes
from support.runs import TinyJob

pytestmark = pytest.mark.slow


def plan_of(job):
    nodes = job.manifest.with_name("nodes.yaml")
    nodes.write_text(yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": gpu_nodes("H100")}))
    result = finetune("plan", "-f", job.manifest, "--nodes", nodes, "-o", "json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def test_a_checkpoint_holds_only_what_is_trained(tmp_path):
    model, job = tiny_model(), TinyJob.create(tmp_path)
    frozen = job.variant("frozen", training={"freeze": [r"lm_head\.weight", r"model\.layers\.0\..*"]})
    adapted = job.variant("adapted", lora={"rank": 2, "targetPattern": ".*q_proj", "trainModules": ["lm_head"]})
    in_full = sum(weight.numel() for part in (model.model.layers[1], model.model.norm) for weight in part.parameters())
    head, adapters = model.lm_head.weight.numel(), 2 * 2 * sum(model.model.layers[0].self_attn.q_proj.weight.shape)

    for own, trained, words in (
        (frozen, in_full, "the backward pass goes through 1 of 2 blocks"),
        (adapted, head + adapters, f"{head:,} of the model's {model.num_parameters() + head:,} parameters are trained"),
    ):
        plan = plan_of(own)
        assert plan["storage"]["checkpointBytes"] == own.planned().plan.storage.checkpoint_bytes == 12 * trained
        assert words in " ".join(plan["reasons"])


@pytest.mark.parametrize("tied", [False, True])
def test_remote_code_is_counted_like_the_same_model_without_it(tmp_path, tied):
    job = TinyJob.create(tmp_path, "llama", {"tie_word_embeddings": tied}, model={"trustRemoteCode": True})
    jobs = [
        job.variant("head", training={"freeze": [r"lm_head\.weight", r".*\.mlp\..*"]}),
        job.variant("norms", training={"freeze": [".*norm.*"]}),
        job.variant("adapted", lora={"targetPattern": ".*q_proj", "trainModules": ["embed_tokens", "mlp"]}),
    ]

    def counts(own):
        facts = prepare(Assignment(name="job", spec=load_manifest(own.manifest).spec)).model
        trained = facts.trained.model_dump(include={"parameters", "block_parameters", "embedding", "head"})
        return trained, facts.parameters, plan_of(own)["storage"]["checkpointBytes"]

    expected = list(map(counts, jobs))
    (job.base / "own.py").write_text("raise ImportError('It needs a package from a GPU image.')\n")
    config = json.loads((job.base / "config.json").read_text())
    (job.base / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "own.Model"}}))

    assert list(map(counts, jobs)) == expected
    broken = job.variant("broken", training={"freeze": ["(mlp"]})
    assert "is not a regular expression" in finetune("check", "-f", broken.manifest).err


def test_the_plan_has_the_longer_context(tmp_path):
    job = TinyJob.create(tmp_path)
    longer = job.variant("longer", model={"configOverrides": {"rope_parameters": {"rope_type": "yarn", "factor": 4}}})

    assert "examples of up to 512" in " ".join(plan_of(job)["reasons"])
    assert "examples of up to 2,048" in " ".join(plan_of(longer)["reasons"])
