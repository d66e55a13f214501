"""The manual's manifests, chart values and command lines are ones that the program accepts."""

import re
import shlex
import shutil
import subprocess
from itertools import pairwise

import pytest
import typer
import yaml

from finetune_api import API_VERSION, KIND
from finetune_api.manifest import read_objects, to_manifest
from finetune_api.overrides import parse_override, parse_sweep
from finetune_api.spec.job import FineTuneJobSpec
from finetune_cli.main import app
from finetune_operator.inputs.settings import Settings
from support.manual import PAGES, REPO, blocks, finetune_arguments, prose, shell_lines

CHART = REPO / "charts/finetune-operator"
CHART_KEYS = yaml.safe_load((CHART / "values.yaml").read_text()).keys()
SPEC_KEYS = {field.alias for field in FineTuneJobSpec.model_fields.values()}
SMALLEST_SPEC = {"model": {"uri": "hf://a/b"}, "dataset": {"uri": "pvc://a/b"}, "output": {"uri": "pvc://a/c"}}
COMMANDS = typer.main.get_command(app).commands
TEXTS = [(page.name, page.read_text(encoding="utf-8")) for page in PAGES]
LINES = [(name, line) for name, text in TEXTS for line in shell_lines(text)]
DOCUMENTS = [(name, body) for name, text in TEXTS for body in map(yaml.safe_load, blocks(text, "yaml")) if body]

needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm, which `make test-fast` provides")


def cases(entries):
    assert entries
    return [pytest.param(value, id=name) for name, value in entries]


def is_chart_values(document):
    return bool(document.keys() & CHART_KEYS)


def is_for_another_program(document):
    """Whether this is a Kubernetes object of another kind, or settings for Kueue or Argo CD."""
    return document.get("kind", KIND) != KIND or bool(document.keys() & {"waitForPodsReady", "data"})


def render(*options, values=""):
    """Renders the chart, whose schema refuses unknown values, and has the operator read the result."""
    command = ["helm", "template", CHART, "--kube-version=1.34.0", "--show-only=templates/settings.yaml", "--values=-"]
    result = subprocess.run([*command, *options], input=values, cwd=REPO, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return Settings.model_validate_json(yaml.safe_load(result.stdout)["data"]["settings.json"])


@pytest.mark.parametrize(
    "document", cases([(n, d) for n, d in DOCUMENTS if not is_chart_values(d) and not is_for_another_program(d)])
)
def test_a_manifest_or_a_part_of_one_is_valid(document):
    if "kind" not in document:
        part = {"spec": document} if document.keys() & SPEC_KEYS else document
        document = {"apiVersion": API_VERSION, "kind": KIND, **part, "spec": SMALLEST_SPEC | part.get("spec", {})}

    assert to_manifest(document).spec


@pytest.mark.parametrize("file", sorted(REPO.glob("examples/**/*.yaml")), ids=lambda file: file.name)
def test_an_example_is_valid(file):
    assert [to_manifest(job, file) for job in read_objects(file)[0]]


@needs_helm
@pytest.mark.parametrize("values", cases([(name, body) for name, body in DOCUMENTS if is_chart_values(body)]))
def test_a_block_of_chart_values_is_accepted(values):
    assert render(values=yaml.safe_dump(values)) != Settings()


@needs_helm
@pytest.mark.parametrize("line", cases([(name, line) for name, line in LINES if line.startswith("helm ")]))
def test_the_values_of_a_helm_command_are_accepted(line):
    words = shlex.split(line.replace("$REGISTRY", "registry.example.com"))
    options = [f"{word}={words[at + 1]}" for at, word in enumerate(words) if word in ("--set", "--values")]

    assert options
    assert render(*options)


@pytest.mark.parametrize("line", cases([(name, line) for name, line in LINES if finetune_arguments(line)]))
def test_a_command_line_parses(line, tmp_path, monkeypatch):
    (tmp_path / "photo.jpg").touch()  # The parser checks that an image exists.
    monkeypatch.chdir(tmp_path)
    name, *arguments = finetune_arguments(line)
    if name.startswith("-"):
        assert any(name in option.opts for option in typer.main.get_command(app).params)
        return
    COMMANDS[name].make_context(name, list(arguments))

    for option, value in pairwise(arguments):
        if option in ("--set", "--sweep"):
            assert (parse_override if option == "--set" else parse_sweep)(value)
        if value.startswith("examples/") and option == "-f":
            assert (REPO / value).exists()


@pytest.mark.parametrize("text", cases(TEXTS))
def test_the_commands_and_options_in_running_text_exist(text):
    for mention in re.findall(r"`(?:kubectl )?finetune ([a-z][^`]*)`", prose(text)):
        name, *arguments = mention.split()
        options = {option for parameter in COMMANDS[name].params for option in parameter.opts}
        assert {word for word in arguments if word.startswith("-")} <= options, mention
