"""The project works when installed as users install it, away from the checkout."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.cluster import REPO
from support.workspace import token_rows

pytestmark = pytest.mark.slow

MANIFEST = """
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata: {name: installed}
spec:
  model: {uri: model}
  dataset: {uri: rows.jsonl}
  output: {uri: output}
  training: {maxSteps: 2, batchSize: 4}
  resources: {gpus: 0}
"""
NODE = {
    "kind": "Node",
    "metadata": {"name": "node"},
    "status": {"allocatable": {"cpu": "8", "memory": "32Gi"}, "conditions": [{"type": "Ready", "status": "True"}]},
}


class Environment:
    """A new virtual environment, and a folder to work in."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", symlinks=True)

    def install(self, *arguments):
        pip = [sys.executable, "-m", "pip", "--python", self.folder / "venv/bin/python"]
        subprocess.run([*pip, "install", "-qq", "--no-compile", "-c", REPO / "constraints.txt", *arguments], check=True)

    def borrow_dependencies(self):
        """Saves installing torch again. Python follows no .pth file in a borrowed folder, so the checkout stays out."""
        (packages,) = self.folder.glob("venv/lib/*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def run(self, program, *arguments):
        command = [self.folder / "venv/bin" / program, *arguments]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)


@pytest.fixture
def environment(tmp_path):
    from support.models import save_tiny_model  # imports torch, which collecting this file need not

    save_tiny_model(tmp_path / "model")
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, token_rows(8))))
    (tmp_path / "job.yaml").write_text(MANIFEST)
    return Environment(tmp_path)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-qq", "--no-deps", "-w", folder, REPO], check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_finetune_run_trains_outside_the_checkout(environment, wheel, source):
    environment.install("--no-deps", wheel if source == "wheel" else f"git+{REPO.as_uri()}")
    environment.borrow_dependencies()
    location = environment.run("python", "-c", "import finetune_trainer; print(finetune_trainer.__file__)").stdout
    assert Path(location).is_relative_to(environment.folder)

    result = environment.run("finetune", "run", "-f", "job.yaml")

    assert result.returncode == 0, result.stdout + result.stderr
    assert (environment.folder / "output/model/config.json").is_file()
    assert (environment.folder / "output/report.html").is_file()


def test_the_command_line_installs_without_torch_and_names_the_extra_it_lacks(environment, wheel):
    environment.install(wheel)
    assert "ModuleNotFoundError" in environment.run("python", "-c", "import torch").stderr
    assert "submit" in environment.run("kubectl-finetune", "--help").stdout

    (environment.folder / "nodes.yaml").write_text(json.dumps({"kind": "List", "items": [NODE]}))
    plan = environment.run("finetune", "plan", "-f", "job.yaml", "--nodes", "nodes.yaml", "-o", "json")
    assert plan.returncode == 0, plan.stderr
    assert json.loads(plan.stdout)["vendor"] == "cpu"

    refusal = environment.run("finetune", "run", "-f", "job.yaml")
    assert refusal.returncode == 2
    assert "[trainer]" in refusal.stderr
    assert "Traceback" not in refusal.stderr
