"""The whole path: the operator as a pod, a job in two pods on two nodes, and a model that stock transformers loads."""

import json
import shutil
import subprocess
import sys

import pytest

from support.cluster import wait_for

pytestmark = pytest.mark.e2e

TWO_NODES = {"gpus": 0, "nodes": 2}
# The rows count upwards, so a model that has learned them goes on counting.
GENERATE = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(model.generate(torch.tensor([[17, 18, 19, 20]]), max_new_tokens=4, do_sample=False)[0, 4:].tolist())
"""
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)


def test_a_job_trains_on_two_nodes_and_leaves_only_its_output(workspace):
    name = "a-legal-name.that-is-longer-than-any-label-or-host-name-may-be-in-kubernetes"
    workspace.submit(name, resources=TWO_NODES, training={"maxSteps": 30, "batchSize": 8, "learningRate": 1e-2})
    workspace.wait_phase(name, "Succeeded")
    workspace.kubectl("wait", "--for=condition=Succeeded", f"ftj/{name}", "--timeout=60s")

    assert len({pod["spec"]["nodeName"] for pod in workspace.trainer_pods()}) == 2
    assert [line["step"] for line in workspace.metrics(name)] == list(range(1, 31))

    workspace.kubectl("delete", "ftj", name)
    wait_for(lambda: not workspace.list("jobs,pods,services"), "the children to go")

    command = [sys.executable, "-c", GENERATE, workspace.path / name / "model"]
    assert json.loads(subprocess.check_output(command)) == [21, 22, 23, 24]


def test_context_parallelism_across_two_pods_keeps_the_loss_curve(workspace):
    workspace.submit("whole")
    workspace.submit("split", resources=TWO_NODES, runtime={"contextParallel": 2})
    workspace.wait_phase("whole", "Succeeded")
    status = workspace.wait_phase("split", "Succeeded")

    assert (status["plan"]["nodes"], status["runtime"]["contextParallel"]) == (2, 2)
    assert len(workspace.metrics("split")) == 4
    for whole, split in zip(workspace.metrics("whole"), workspace.metrics("split"), strict=True):
        assert split["trainedTokens"] == whole["trainedTokens"]
        assert split["loss"] == pytest.approx(whole["loss"], rel=1e-4)
        assert split["gradNorm"] == pytest.approx(whole["gradNorm"], rel=1e-4)


def test_a_job_takes_a_template_from_a_config_map_a_slice_and_a_longer_context(workspace, tiny_model, tmp_path):
    from support.tokenizers import save_tiny_tokenizer

    workspace.add_folder("chat-model", save_tiny_tokenizer(shutil.copytree(tiny_model, tmp_path / "chat-model")))
    workspace.add_rows("chats.jsonl", [{"prompt": f"Question {n}", "completion": f"Answer {n}"} for n in range(40)])
    workspace.kubectl("create", "configmap", "templates", f"--from-literal=chat.jinja={TEMPLATE}")
    yarn = {"rope_type": "yarn", "factor": 4}
    model = {"uri": "pvc://work/chat-model", "chatTemplate": "configmap://templates/chat.jinja"}
    workspace.submit(
        "recipe",
        model=model | {"configOverrides": {"rope_parameters": yarn}},
        dataset={"uri": "pvc://work/chats.jsonl", "split": "train[:40%]", "trainOn": "all"},
        training={"epochs": 1.5, "batchSize": 8},
    )
    status = workspace.wait_phase("recipe", "Succeeded")

    exported = workspace.path / "recipe" / "model"
    assert (status["facts"]["data"]["examples"], len(workspace.metrics("recipe"))) == (16, 3)
    assert json.loads((exported / "tokenizer_config.json").read_text())["chat_template"] == TEMPLATE
    assert yarn.items() <= json.loads((exported / "config.json").read_text())["rope_parameters"].items()
