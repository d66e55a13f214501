"""Versions that are written in several files agree."""

import re
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import finetune_api
from finetune_operator.placement.settings import Images
from support.cluster import CHART, REPO

PROJECT = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]


def pins(path):
    return dict(line.split("==") for line in (REPO / path).read_text().splitlines() if not line.startswith("#"))


@pytest.mark.parametrize(
    ("path", "extra"),
    [
        ("operator/requirements.txt", "operator"),
        ("trainer_image/requirements.txt", "trainer"),
        ("trainer_image/requirements.txt", "trackers"),
        ("constraints.txt", "dev"),
    ],
)
def test_pins_satisfy_the_project_and_are_the_versions_tested(path, extra):
    tested = pins("constraints.txt")
    pinned = pins(path) | {"torch": tested["torch"]}  # each Dockerfile installs its own build of torch

    assert pinned.items() <= tested.items()
    for requirement in map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"][extra]):
        name = canonicalize_name(requirement.name)
        assert name in pinned, "run `make lock`"
        assert pinned[name] in requirement.specifier, "run `make lock`"


@pytest.mark.parametrize("flavour", ["cpu", "cuda", "rocm"])
def test_each_trainer_image_has_the_torch_that_is_tested(flavour):
    dockerfile = (REPO / "trainer_image" / f"Dockerfile.{flavour}").read_text()
    assert re.findall(r"(?:torch==|pytorch_release_)([\d.]+)", dockerfile) == [pins("constraints.txt")["torch"]]


@pytest.mark.parametrize("flavour", ["cpu", "cuda", "rocm"])
def test_each_trainer_image_copies_files_that_exist(flavour):
    dockerfile = (REPO / "trainer_image" / f"Dockerfile.{flavour}").read_text().replace("\\\n", " ")
    copies = re.findall(r"^COPY (?!--from)(.+) \S+$", dockerfile, re.MULTILINE)
    sources = " ".join(copies).split()

    assert sources
    assert [source for source in sources if not (REPO / source).exists()] == []


def test_the_code_has_the_version_of_the_project():
    assert finetune_api.__version__ == PROJECT["version"]


def test_the_chart_has_the_version_of_the_project():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == PROJECT["version"]


def test_the_default_images_have_the_version_of_the_project():
    """Nodes keep an image whose tag they know, so an upgrade that reused a tag would go on running the old code."""
    chart = yaml.safe_load((CHART / "values.yaml").read_text())["images"]
    names = [image for image in (*chart.values(), *Images().model_dump().values()) if ":" in str(image)]

    assert len(names) == 15
    assert {re.search(r":([\d.]+)", name)[1] for name in names} == {PROJECT["version"]}


def test_the_changelog_begins_with_the_version_of_the_project():
    assert re.findall(r"^## (.+)", (REPO / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == PROJECT["version"]
