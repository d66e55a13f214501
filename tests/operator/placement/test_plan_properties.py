"""What holds for every plan, on random clusters."""

import random

from finetune_api.errors import JobError
from finetune_operator.placement import plan_job
from finetune_operator.placement.quantities import parse_quantity
from finetune_operator.placement.selectors import parse_term, satisfies
from support.placement import LABELS, LLAMA_1B, LLAMA_8B, LLAMA_70B, SMALL, fleet_of, gpu_nodes, job_spec

# Written apart from finetune_api.kernels, so that a slip there shows here.
HOPPER_AND_LATER = {"H100", "B200", "B300", "RTX-5090"}
RUNS_ON = {
    "flash_attention_4": HOPPER_AND_LATER,
    "flash_attention_3": {"H100"},
    "flash_attention_2": set(LABELS) - {"V100", "T4", "MI100"},
    "sdpa": set(LABELS),
    "eager": set(LABELS),
}


def random_cluster(rng):
    """Nodes, and for each name its model and whether its GPUs are sliced."""
    nodes, truth = [], {}
    for index in range(rng.randint(1, 6)):
        model, gpus, sliced = rng.choice(sorted(LABELS)), rng.choice([1, 2, 4, 7, 8]), rng.random() < 0.2
        counts = {"nvidia.com/gpu.count": str(gpus), "beta.amd.com/gpu.device-id.x": str(gpus)}
        made = gpu_nodes(
            model,
            rng.randint(1, 5),
            gpus * (4 if sliced else 1),
            labels=counts,
            name=str(index),
            ready=rng.random() < 0.9,
        )
        nodes += made
        truth |= {raw["metadata"]["name"]: (model, sliced) for raw in made}
    return nodes, truth


def random_job(rng):
    traits = {trait: rng.random() < 0.15 for trait in ("sinks", "softcap", "attention_dropout")}
    model = rng.choice([SMALL, SMALL, LLAMA_1B, LLAMA_8B, LLAMA_70B]).model_copy(update=traits)
    spec = job_spec(
        lora=rng.choice([None, {}]),
        training={"maxLength": rng.choice([512, 4096, 65_536])},
        resources={
            "gpus": rng.choice(["auto"] * 4 + [2, 8, 12]),
            "vendor": rng.choice(["any", "any", "nvidia", "amd"]),
        },
        runtime={"attention": rng.choice(["auto"] * 8 + list(RUNS_ON)), "contextParallel": rng.choice(["auto", 1, 2])},
    )
    return spec, model


def test_no_plan_mixes_gpus_exceeds_a_node_or_names_a_kernel_its_gpu_lacks():
    planned = 0
    for seed in range(600):
        rng = random.Random(seed)
        nodes, truth = random_cluster(rng)
        spec, model = random_job(rng)
        try:
            plan = plan_job(spec, model, fleet_of(nodes))
        except JobError:
            continue
        planned += 1
        term = parse_term({"matchExpressions": [e.to_wire() for e in plan.pod.match_expressions]})
        reachable = [
            raw
            for raw in nodes
            if satisfies(raw["metadata"]["name"], raw["metadata"]["labels"], term)
            and int(raw["status"]["allocatable"].get(plan.resource_name, 0)) >= plan.processes_per_node
            and parse_quantity(raw["status"]["allocatable"]["memory"]) >= parse_quantity(plan.pod.memory)
            and raw["status"]["conditions"][0]["status"] == "True"
        ]
        ((gpu, sliced),) = {truth[raw["metadata"]["name"]] for raw in reachable}
        assert gpu == plan.gpu, seed
        assert len(reachable) >= plan.nodes, seed
        assert plan.resource_name == f"{plan.vendor}.com/gpu", seed
        assert spec.resources.vendor in ("any", plan.vendor), seed
        assert spec.resources.gpus in ("auto", plan.ranks), seed
        assert not sliced or plan.ranks == 1, seed
        assert gpu in RUNS_ON[plan.attention], seed
        assert spec.runtime.attention in ("auto", plan.attention), seed
        assert not model.sinks or plan.attention in ("flash_attention_4", "eager"), seed
        assert not model.attention_dropout or plan.attention not in ("flash_attention_3", "flash_attention_4"), seed
        assert plan.precision != "bf16" or gpu not in ("V100", "T4"), seed
        assert plan.ranks % plan.context_parallel == plan.ranks % plan.shard_size == 0, seed
    assert planned > 200
