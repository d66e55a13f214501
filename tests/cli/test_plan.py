"""`finetune plan` and `finetune nodes` on a saved list of nodes, and `finetune init`."""

import io
import json
import struct
import subprocess
import sys
from unittest import mock

import pytest
import yaml

from finetune_api.errors import ClusterError
from finetune_api.manifest import load_manifest
from finetune_client import client
from support.commands import finetune
from support.dra import allocated_claim, nvidia_gpu, resource_slice
from support.placement import gpu_nodes, node

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "vocab_size": 512,
    "max_position_embeddings": 512,
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A model of which only the config and the weights' header mean anything, and two pools."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(CONFIG))
    tensor = {"dtype": "F32", "shape": [512, 64], "data_offsets": [0, 512 * 64 * 4]}
    header = json.dumps({"model.embed_tokens.weight": tensor}).encode()
    (tmp_path / "model/model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(512 * 64 * 4))
    nodes = [*gpu_nodes("H100", 2), *gpu_nodes("MI300X"), *gpu_nodes("MI300X", name="down", ready=False), node("cpu")]
    (tmp_path / "nodes.yaml").write_text(yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": nodes}))
    return tmp_path


def plan_arguments(folder, **spec):
    uris = {"model": {"uri": "model"}, "dataset": {"uri": "absent.jsonl"}, "output": {"uri": "pvc://out/job"}}
    manifest = {"apiVersion": "finetune.dev/v1alpha1", "kind": "FineTuneJob", "spec": uris | spec}
    (folder / "job.yaml").write_text(yaml.safe_dump(manifest))
    return "plan", "-f", "job.yaml", "--nodes", "nodes.yaml"


@pytest.mark.parametrize(("output", "parse"), [("json", json.loads), ("yaml", yaml.safe_load)])
def test_the_plan_is_the_one_object_on_standard_output(folder, output, parse):
    result = finetune(*plan_arguments(folder, resources={"gpus": 16}), "-o", output)
    expected = {
        "vendor": "nvidia",
        "gpu": "H100",
        "architecture": "sm_90",
        "resourceName": "nvidia.com/gpu",
        "attention": "flash_attention_3",
        "precision": "bf16",
        "nodes": 2,
        "processesPerNode": 8,
        "contextParallel": 1,
        "activationCheckpointing": False,
    }
    assert (result.code, parse(result.out) | expected) == (0, parse(result.out))


def test_a_manifest_may_come_from_standard_input(folder, monkeypatch):
    from_file = finetune(*plan_arguments(folder))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((folder / "job.yaml").read_bytes())))
    assert from_file.code == 0
    assert finetune("plan", "-f", "-", "--nodes", "nodes.yaml") == from_file


def test_the_text_gives_the_reasons(folder):
    result = finetune(*plan_arguments(folder, resources={"vendor": "amd"}))
    assert "1 x MI300X (amd.com/gpu)" in result.out
    assert "- flash_attention_2: the fastest kernel for gfx942" in result.out


def test_a_job_that_cannot_be_placed_exits_2_with_a_message(folder):
    result = finetune(*plan_arguments(folder, resources={"gpuModels": ["B200"]}), "-o", "json")
    assert (result.code, result.out) == (2, "")
    assert "NoMatchingNodes" in result.err
    assert "2 nodes with 8 x H100" in result.err


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "cannot read"),
        ("NAME STATUS\nnode-1 Ready", "is not the output of"),
        ("items: [{kind: Pod}]", "holds a Pod"),
        ("items: [{kind: Node}]", "is not the output of"),
        ("items: [{kind: ResourceSlice, metadata: {name: a}}]", "is not the output of"),
        ("a: [", "is not the output of"),
        ("items: []", "no GPUs"),
    ],
)
def test_a_bad_list_of_nodes_is_named(folder, content, said):
    (folder / "nodes.yaml").unlink()
    if content:
        (folder / "nodes.yaml").write_text(content)
    result = finetune(*plan_arguments(folder))
    assert result.code == 2
    assert said in result.err


def test_without_a_cluster_the_message_points_to_the_saved_list(folder):
    result = finetune(*plan_arguments(folder)[:3], "--kubeconfig", "absent")
    assert result.code == 2
    assert "--nodes" in result.err


@pytest.mark.slow
def test_planning_needs_no_package_of_the_trainer(folder):
    hidden = ("torch", "transformers", "numpy", "pyarrow", "safetensors", "s3fs", "kopf")
    program = f"import sys; sys.modules.update(dict.fromkeys({hidden})); from finetune_cli.main import main; main()"

    def run(*arguments):
        return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)

    assert json.loads(run(*plan_arguments(folder), "-o", "json").stdout)["gpu"] == "MI300X"
    refused = run("run", "-f", "job.yaml")
    assert refused.returncode == 2
    assert "pip install 'finetune-operator[trainer]'" in refused.stderr


def test_nodes_lists_each_pool_and_what_it_would_get(folder):
    pools = json.loads(finetune("nodes", "--nodes", "nodes.yaml", "-o", "json").out)["pools"]
    assert [(pool["gpu"], pool["gpus"], pool["free"], pool["attention"], pool["notes"]) for pool in pools] == [
        ("H100", 16, 16, "flash_attention_3", []),
        ("MI300X", 16, 8, "flash_attention_2", ["1 not ready"]),
    ]
    header, first, _ = finetune("nodes", "--nodes", "nodes.yaml").out.splitlines()
    assert first[header.index("ATTENTION") :].startswith("flash_attention_3")


def test_init_writes_a_valid_manifest_whatever_the_addresses_hold(folder):
    dataset = 'pvc://data/a: "b" #$name é.jsonl'
    assert finetune("init", "123", "--dataset", dataset, "-f", "new.yaml").code == 0
    manifest = load_manifest(folder / "new.yaml")
    assert (manifest.document["metadata"]["name"], manifest.spec.dataset.uri) == ("123", dataset)


def test_init_never_overwrites(folder):
    before = (folder / "nodes.yaml").read_text()
    assert finetune("init", "-f", "nodes.yaml").code == 2
    assert (folder / "nodes.yaml").read_text() == before


def test_the_text_gives_the_pods_real_requests_the_network_and_an_estimate(folder):
    nodes = gpu_nodes("H100", 2, allocatable={"vpc.amazonaws.com/efa": 32})
    (folder / "nodes.yaml").write_text(yaml.safe_dump_all(nodes))
    pod = {"resources": {"requests": {"memory": "500Mi"}, "limits": {"cpu": 2}}}
    lines = finetune(*plan_arguments(folder, resources={"gpus": 16}, pod=pod)).out.splitlines()
    fields = {label: value.strip() for label, _, value in (line.partition(":") for line in lines)}

    assert fields["Each pod requests"] == "memory 500Mi, vpc.amazonaws.com/efa 32, cpu 2, nvidia.com/gpu 8"
    assert fields["Network"] == "rdma"
    assert "GPU-hours, for 10,000 examples of 512 tokens, since the data has not been read" in fields["Rough estimate"]


def test_the_saved_list_may_hold_resource_slices_and_claims(folder):
    items = [resource_slice("a", [nvidia_gpu()] * 8), allocated_claim("tenant", "a", range(3)), node("a")]
    (folder / "nodes.yaml").write_text(yaml.safe_dump({"kind": "List", "items": items}))
    (pool,) = json.loads(finetune("nodes", "--nodes", "nodes.yaml", "-o", "json").out)["pools"]

    assert (pool["gpu"], pool["gpus"], pool["free"], pool["notes"]) == ("H100", 8, 5, ["DRA class gpu.nvidia.com"])
    assert "1 x H100 (DRA class gpu.nvidia.com)" in finetune(*plan_arguments(folder)).out


@pytest.mark.parametrize(("status", "code"), [(503, 1), (0, 1), (403, 2)])
def test_a_cluster_that_is_down_has_another_exit_code_than_one_that_refuses(folder, monkeypatch, status, code):
    monkeypatch.setattr(client, "ClusterClient", mock.Mock(side_effect=ClusterError("no answer", status)))
    plan_arguments(folder)
    result = finetune("plan", "-f", "job.yaml")

    assert (result.code, "pass --nodes" in result.err) == (code, True)
