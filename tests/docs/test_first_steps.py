"""The README's and the tutorial's commands that need no cluster, run as they are written but on a tiny model."""

import io
import logging
import shlex
import shutil
import subprocess

import pytest
import yaml

from support.commands import finetune
from support.manual import REPO, blocks, finetune_arguments, shell_lines
from support.models import save_tiny_model
from support.tokenizers import save_tiny_tokenizer

README = (REPO / "README.md").read_text(encoding="utf-8")
TUTORIAL = (REPO / "docs/tutorial.md").read_text(encoding="utf-8")
MANIFEST = (REPO / "examples/tickets.yaml").read_text(encoding="utf-8")


def is_installation(line):
    return line.startswith(("python3 -m venv", "pip install"))


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Runs a text's commands in a copy of the examples, and returns what each `finetune` command printed."""
    shutil.copytree(REPO / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("out*"))
    job = yaml.safe_load(MANIFEST)
    job["spec"]["model"]["uri"] = str(save_tiny_tokenizer(save_tiny_model(tmp_path / "tiny", "llama")))
    job["spec"]["training"]["epochs"] = 1
    (tmp_path / "examples/tickets.yaml").write_text(yaml.safe_dump(job))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)

    def run(text):
        printed = {}
        for line in shell_lines(text):
            words = shlex.split(line)
            if arguments := finetune_arguments(line):
                piped = words[1] if words[0] == "echo" else ""
                monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
                code, printed[arguments[0]], error = finetune(*arguments)
                assert code == 0, f"{line}\n{error}"
            elif words[0] == "cd":
                monkeypatch.chdir(words[1])
            elif not is_installation(line):
                subprocess.run(words, check=True)
        return printed

    return run


@pytest.mark.slow
def test_the_readme_gives_a_model_and_the_tutorial_judges_and_merges_it(follow, tmp_path):
    first, second = tmp_path / "examples/out", tmp_path / "build/tutorial/out"
    printed = follow(README.partition("It answers")[0])
    assert ("The held-out loss fell" in printed["run"], bool(printed["chat"].strip())) == (True, True)

    # The tutorial runs the same job, and finds it finished here, which saves starting another trainer.
    shutil.copytree(first, second)
    printed = follow(TUTORIAL.partition("## 5. Start a cluster")[0])

    counts = [line for line in TUTORIAL.splitlines() if line.startswith(("Format:", "Rows:", "Examples:"))]
    assert printed["check"].splitlines()[:3] == counts
    assert (" of 20 right, against " in printed["report"], bool(printed["chat"].strip())) == (True, True)
    assert " of 12 right." in printed["evaluate"]
    assert ((second / "report.html").exists(), (second / "merged/config.json").exists()) == (True, True)
    assert (second / "metrics.jsonl").read_text() == (first / "metrics.jsonl").read_text()


def test_the_tutorial_shows_the_manifest_that_it_runs():
    assert yaml.safe_load(blocks(TUTORIAL, "yaml")[0]) == yaml.safe_load(MANIFEST)


def test_the_readme_and_the_tutorial_install_the_pinned_torch_in_the_same_way():
    in_readme, in_tutorial = (list(filter(is_installation, shell_lines(text))) for text in (README, TUTORIAL))
    (pinned,) = (line for line in (REPO / "constraints.txt").read_text().splitlines() if line.startswith("torch=="))

    assert in_readme == in_tutorial
    assert f"{pinned}+cpu" in shlex.split(in_readme[1])


def test_ci_runs_the_readmes_test_command():
    assert ["make", "test"] in [shlex.split(line, comments=True) for line in shell_lines(README)]
    assert (REPO / ".ci/run").read_text().rstrip().endswith(" make test")
