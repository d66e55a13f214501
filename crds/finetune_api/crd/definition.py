"""The CustomResourceDefinition, and the schema that editors check manifests against."""

from finetune_api import API_VERSION, GROUP, KIND, PLURAL, VERSION
from finetune_api.crd.schema import RULES, Schema, plain_schema, shape_only, structural
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.status import FineTuneJobStatus

FIXED = ("model", "dataset", "output", "lora", "training")
FIXED_WHILE_ACTIVE = ("resources", "runtime", "pod")

SCHEMES = {
    ("model", "uri"): ("hf", "pvc", "s3"),
    ("model", "cacheUri"): ("pvc", "s3"),
    ("dataset", "uri"): ("hf", "pvc", "s3", "configmap"),
    ("dataset", "evalUri"): ("hf", "pvc", "s3", "configmap"),
    ("output", "uri"): ("pvc", "s3"),
}

_DESCRIPTION = "Fine-tunes one model on one dataset, on hardware that the operator chooses."
_WIDE = 1
_COLUMNS = (
    ("Phase", "string", ".status.phase", 0),
    ("GPUs", "string", ".status.summary.gpus", 0),
    ("Step", "string", ".status.summary.step", 0),
    ("Loss", "string", ".status.summary.loss", 0),
    ("Left", "string", ".status.summary.timeLeft", 0),
    ("Reason", "string", ".status.reason", 0),
    ("Attention", "string", ".status.runtime.attention", _WIDE),
    ("Tokens/s", "string", ".status.summary.tokensPerSecond", _WIDE),
    ("Restarts", "integer", ".status.restarts", _WIDE),
    ("Age", "date", ".metadata.creationTimestamp", 0),
)


def _edit_rules() -> list[Schema]:
    """They stand at the root, the one place from which a rule sees both spec and status."""
    idle = "!has(oldSelf.status) || !has(oldSelf.status.phase) || oldSelf.status.phase in ['Pending', 'Suspended']"
    fixed = [
        {
            "rule": f"has(self.spec.{name}) ? has(oldSelf.spec.{name}) && self.spec.{name} == oldSelf.spec.{name}"
            f" : !has(oldSelf.spec.{name})",
            "message": f"{name} cannot change; create a new job with its own output",
            "fieldPath": f".spec.{name}",
        }
        for name in FIXED
    ]
    fixed_while_active = [
        {
            "rule": f"{idle} || self.spec.{name} == oldSelf.spec.{name}",
            "message": f"{name} can change only while the job is Pending or Suspended; set spec.suspend first",
            "fieldPath": f".spec.{name}",
        }
        for name in FIXED_WHILE_ACTIVE
    ]
    return fixed + fixed_while_active


def _address_rules(schemes: tuple[str, ...]) -> list[Schema]:
    """An address cannot be edited, so a slip is best refused at apply."""
    forms = ", ".join(f"{scheme}://" for scheme in schemes)
    return [
        {
            "rule": f"!self.contains('://') || self.matches('^({'|'.join(schemes)})://[^/]')",
            "message": f"use {forms} or a plain path",
        },
        {"rule": "!self.contains('://') || !self.matches('/[.][.](/|$)')", "message": "must not contain '..'"},
    ]


def object_schema() -> Schema:
    spec = structural(plain_schema(FineTuneJobSpec))
    for (section, field), schemes in SCHEMES.items():
        spec["properties"][section]["properties"][field][RULES] = _address_rules(schemes)
    status = shape_only(structural(plain_schema(FineTuneJobStatus)))
    conditions = status["properties"]["conditions"]
    conditions |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    conditions["items"]["required"] = ["type"]
    return {
        "type": "object",
        "description": _DESCRIPTION,
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": spec,
            "status": status,
        },
        RULES: _edit_rules(),
    }


def definition() -> Schema:
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            {"name": name, "type": kind, "jsonPath": path, "priority": priority}
            for name, kind, path, priority in _COLUMNS
        ],
        "schema": {"openAPIV3Schema": object_schema()},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Deleting a CRD deletes every object of its kind, so helm uninstall must leave it.
        "metadata": {"name": f"{PLURAL}.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["ftj"]},
            "versions": [version],
        },
    }


def editor_schema() -> Schema:
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": KIND,
        "description": _DESCRIPTION,
        "type": "object",
        "required": ["apiVersion", "kind", "metadata", "spec"],
        "additionalProperties": False,
        "properties": {
            "apiVersion": {"const": API_VERSION},
            "kind": {"const": KIND},
            "metadata": {"type": "object"},
            "spec": plain_schema(FineTuneJobSpec),
            "status": {"type": "object"},
        },
    }
