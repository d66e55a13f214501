"""What is generated from the models is up to date and complete."""

import json
import re
from pathlib import Path

import pytest
from pydantic import ValidationError

from finetune_api.crd.definition import SCHEMES, object_schema
from finetune_api.crd.files import generated_files
from support.placement import job_spec

REPO = Path(__file__).parents[2]


def undescribed(schema, path):
    for name, child in schema.get("items", schema).get("properties", {}).items():
        if not child.get("description"):
            yield f"{path}.{name}"
        yield from undescribed(child, f"{path}.{name}")


def test_no_generated_file_is_stale():
    stale = [name for name, text in generated_files().items() if (REPO / name).read_text(encoding="utf-8") != text]

    assert not stale, "run `make generate`"


def test_kubectl_explain_describes_every_field():
    parts = object_schema()["properties"]

    assert [*undescribed(parts["spec"], "spec"), *undescribed(parts["status"], "status")] == []


@pytest.mark.parametrize(("section", "field"), SCHEMES)
def test_the_crd_takes_the_same_schemes_as_the_models(section, field):
    def is_taken(scheme):
        uri = f"{scheme}://a" + {"job": "", "oci": "/b:c"}.get(scheme, "/b")
        try:
            return bool(job_spec(**{section: {"uri": "s3://a/b", field: uri}}))
        except ValidationError:
            return False

    assert tuple(filter(is_taken, ("hf", "pvc", "s3", "configmap", "job", "oci", "gs"))) == SCHEMES[section, field]


def test_helm_finds_only_the_pod_settings_to_expand_in_the_crd():
    lines = generated_files()["charts/finetune-operator/templates/crd.yaml"].splitlines()

    assert [line.split(":")[0].strip() for line in lines if "{{" in line] == ["finetune.dev/pod-settings"]


def test_no_rule_names_a_field_by_a_reserved_word_of_cel():
    """Kubernetes 1.31 refuses such a CRD, though the later version on which the tests run accepts it."""
    reserved = "as break const continue else for function if import in let loop namespace package return var void while"
    rules = re.findall(r'"rule": "(.*?)"[,}]', json.dumps(object_schema()))
    fields = {word for rule in rules for word in re.findall(r"\.(\w+)", rule)}

    assert "builtin" in fields
    assert not fields & set(reserved.split())
