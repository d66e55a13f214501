"""`finetune plan` counts the weights that a job trains, and the context that its overrides give."""

import json

import pytest
import yaml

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


def test_the_plan_has_the_longer_context(tmp_path):
    job = TinyJob.create(tmp_path)
    longer = job.variant("longer", model={"configOverrides": {"rope_parameters": {"rope_type": "yarn", "factor": 4}}})

    assert "examples of up to 512" in " ".join(plan_of(job)["reasons"])
    assert "examples of up to 2,048" in " ".join(plan_of(longer)["reasons"])
