"""Builders of nodes, specs and model facts for tests of planning."""

from finetune_api.facts import DataFacts, ExpertFacts, Facts, ModelFacts, SublayerFacts
from finetune_api.spec.job import FineTuneJobSpec
from finetune_operator.placement import Fleet, PlacementSettings
from finetune_operator.placement.selectors import parse_term, satisfies


def prefixed(prefix, pairs):
    return {prefix + key: value for key, _, value in (pair.partition("=") for pair in pairs.split())}


def nvidia_labels(product, capability, mebibytes, driver=580):
    major, minor = capability.split(".")
    return prefixed(
        "nvidia.com/",
        f"gpu.product={product} gpu.compute.major={major} gpu.compute.minor={minor} gpu.memory={mebibytes} "
        f"cuda.driver-version.major={driver}",
    )


LABELS = {
    "V100": nvidia_labels("Tesla-V100-SXM2-32GB", "7.0", 32768),
    "T4": nvidia_labels("Tesla-T4", "7.5", 15360),
    "A100": nvidia_labels("NVIDIA-A100-SXM4-80GB", "8.0", 81920),
    "L4": nvidia_labels("NVIDIA-L4", "8.9", 23034),
    "H100": nvidia_labels("NVIDIA-H100-80GB-HBM3", "9.0", 81559),
    "B200": nvidia_labels("NVIDIA-B200", "10.0", 183359),
    "B300": nvidia_labels("NVIDIA-B300-SXM6-AC", "10.3", 275040),
    "RTX-5090": nvidia_labels("NVIDIA-GeForce-RTX-5090", "12.0", 32607),
    "MI100": prefixed("amd.com/gpu.", "device-id=738c vram=32G"),
    "MI210": prefixed("amd.com/gpu.", "device-id=740f vram=64G"),
    "MI300X": prefixed("amd.com/gpu.", "device-id=74a1 vram=192G cu-count=304"),
    "MI355X": prefixed("amd.com/gpu.", "device-id=75a3 vram=288G"),
    "RX-7900": prefixed("amd.com/gpu.", "device-id=744c vram=24G"),
    "RX-9070": prefixed("amd.com/gpu.", "device-id=7550 vram=16G"),
}


def node(name, labels=None, allocatable=None, *, taints=(), ready=True, cordoned=False):
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}},
        "spec": {"taints": list(taints), "unschedulable": cordoned},
        "status": {
            "allocatable": {"cpu": "96", "memory": "1000Gi"} | {k: str(v) for k, v in (allocatable or {}).items()},
            "conditions": [{"type": "Ready", "status": str(ready)}],
        },
    }


def gpu_nodes(model, nodes=1, gpus=8, *, labels=None, name=None, allocatable=None, **state):
    resource = "amd.com/gpu" if "amd.com/gpu.device-id" in LABELS[model] else "nvidia.com/gpu"
    offered = {resource: gpus} | (allocatable or {})
    return [
        node(f"{name or model.lower()}-{index}", LABELS[model] | (labels or {}), offered, **state)
        for index in range(nodes)
    ]


def gpu_pod(uid, node_name, gpus, resource="nvidia.com/gpu", phase="Running"):
    containers = [{"resources": {"limits": {resource: str(gpus)}}}]
    return {
        "metadata": {"uid": uid},
        "spec": {"nodeName": node_name, "containers": containers},
        "status": {"phase": phase},
    }


def fleet_of(*node_lists, settings=None):
    fleet = Fleet(PlacementSettings.model_validate(settings or {}))
    for nodes in node_lists:
        for raw in nodes:
            fleet.put_node(raw)
    return fleet


def reachable(plan, nodes):
    """The names of the nodes that the plan's node affinity allows."""
    term = parse_term({"matchExpressions": [entry.to_wire() for entry in plan.pod.match_expressions]})
    return {
        raw["metadata"]["name"] for raw in nodes if satisfies(raw["metadata"]["name"], raw["metadata"]["labels"], term)
    }


def job_spec(**fields):
    uris = {"model": {"uri": "hf://a/b"}, "dataset": {"uri": "pvc://data/rows"}, "output": {"uri": "pvc://out/job"}}
    return FineTuneJobSpec.model_validate(uris | fields)


def llama(
    layers, hidden, intermediate, heads, key_value_heads, vocabulary=128_256, tied=False, context=131_072, **more
):
    head_size = hidden // heads
    block = 2 * hidden * (hidden + key_value_heads * head_size) + 3 * hidden * intermediate + 2 * hidden
    return ModelFacts(
        model_type="llama",
        parameters=layers * block + hidden + vocabulary * hidden * (1 if tied else 2),
        layers=layers,
        hidden_size=hidden,
        intermediate_size=intermediate,
        attention_heads=heads,
        key_value_heads=key_value_heads,
        head_size=head_size,
        vocabulary_size=vocabulary,
        tied_embeddings=tied,
        context_length=context,
        sublayers=SublayerFacts(
            norm_width=2 * layers * hidden,
            attention_layers=layers,
            dense_layers=layers,
            dense_width=intermediate,
            activation="gated",
        ),
        **more,
    )


SMALL = llama(30, 576, 1536, 9, 3, vocabulary=49_152, tied=True)
LLAMA_1B = llama(16, 2048, 8192, 32, 8, tied=True)
LLAMA_8B = llama(32, 4096, 14_336, 32, 8)
LLAMA_70B = llama(80, 8192, 28_672, 64, 8)


def qwen3_mixture(layers, hidden, heads, width):
    attention = 2 * (heads + 4) * 128
    experts = ExpertFacts(
        layers=layers, count=128, parameters=layers * 128 * 3 * hidden * width, per_token=8, width=width, shared_width=0
    )
    dense = llama(layers, hidden, 8 * width, heads, 4, vocabulary=151_936, context=40_960)
    sizes = {
        "parameters": experts.parameters + layers * hidden * attention + 2 * 151_936 * hidden,
        "head_size": 128,
        "lora_width": layers * (4 * hidden + attention),
        "sublayers": dense.sublayers.model_copy(update={"dense_layers": 0, "experts": experts}),
    }
    return dense.model_copy(update=sizes)


QWEN3_30B = qwen3_mixture(48, 2048, 32, 768)
QWEN3_235B = qwen3_mixture(94, 4096, 64, 1536)


def with_data(model, longest, mean=None):
    mean = mean or longest
    counts = {"rows": 1000, "examples": 1000, "tokens": 1000 * mean, "trained_tokens": 500 * mean}
    return Facts(model=model, data=DataFacts(format="messages", dropped=0, truncated=0, longest=longest, **counts))


def with_pairs(model, length):
    """Pairs whose sequences have that length, of which half is the prompt."""
    facts = with_data(model, 2 * length)
    computed = dict.fromkeys(("longest_computed", "longest_computed_split"), 3 * length // 2)
    return facts.model_copy(update={"data": facts.data.model_copy(update=computed)})
