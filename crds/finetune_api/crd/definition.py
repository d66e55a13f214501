"""The CustomResourceDefinition, and the schema that editors check manifests against."""

from itertools import groupby

from pydantic import BaseModel

from finetune_api import API_VERSION, GROUP, KIND, PLURAL, VERSION
from finetune_api.crd.schema import RULES, Schema, plain_schema, shape_only, structural
from finetune_api.images import IMAGE, IMAGE_FORM
from finetune_api.publishing import TARGET, TARGET_FORM
from finetune_api.spec.fields import Edit, spec_fields
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.status import FineTuneJobStatus


def fields_with(edit: Edit, model: type[BaseModel] = FineTuneJobSpec) -> tuple[str, ...]:
    """Returns the dotted names of the fields with this edit rule.

    A section whose fields all have it is named as a whole.
    """
    names = []
    for section, members in groupby(spec_fields(model), key=lambda field: field.path[0]):
        fields = list(members)
        if all(field.edit == edit for field in fields):
            names.append(section)
        else:
            names += [field.name for field in fields if field.edit == edit]
    return tuple(names)


FIXED = fields_with(Edit.NEVER)
FIXED_WHILE_ACTIVE = fields_with(Edit.WHILE_IDLE)

SCHEMES = {
    ("model", "uri"): ("hf", "pvc", "s3", "job", "oci"),
    ("model", "cacheUri"): ("pvc", "s3"),
    ("dataset", "uri"): ("hf", "pvc", "s3", "configmap"),
    ("dataset", "evalUri"): ("hf", "pvc", "s3", "configmap"),
    ("code", "uri"): ("hf", "pvc", "s3", "configmap"),
    ("output", "uri"): ("pvc", "s3"),
}

_DESCRIPTION = "Fine-tunes one model on one dataset, on hardware that the operator chooses."
_WIDE = 1
_COLUMNS = (
    ("Phase", "string", ".status.phase", 0),
    ("GPUs", "string", ".status.summary.gpus", 0),
    ("Step", "string", ".status.summary.step", 0),
    ("Reward", "string", ".status.summary.reward", 0),
    ("Loss", "string", ".status.summary.loss", 0),
    ("Score", "string", ".status.summary.score", 0),
    ("Left", "string", ".status.summary.timeLeft", 0),
    ("Reason", "string", ".status.reason", 0),
    ("Attention", "string", ".status.runtime.attention", _WIDE),
    ("Tokens/s", "string", ".status.summary.tokensPerSecond", _WIDE),
    ("Restarts", "integer", ".status.restarts", _WIDE),
    ("Submitter", "string", ".status.submitter", _WIDE),
    ("Age", "date", ".metadata.creationTimestamp", 0),
    ("Message", "string", ".status.message", _WIDE),
)


def _unchanged(name: str, spec: Schema, prefix: str = "") -> str:
    """Returns a CEL expression that holds if the field is absent from both versions of the spec, or equal in both.

    The API server runs every rule on each write of the status too, and pays for each step along a path. So a field that
    is required or has a default is not tested with has().
    """
    optional, schema, keys = [], spec, name.split(".")
    for depth, key in enumerate(keys, start=1):
        if key not in schema.get("required", ()) and "default" not in schema["properties"][key]:
            optional.append(prefix + ".".join(keys[:depth]))
        schema = schema["properties"][key]
    is_equal = f"self.{prefix}{name} == oldSelf.{prefix}{name}"
    if not optional:
        return is_equal
    in_new, in_old = (" && ".join(f"has({root}.{path})" for path in optional) for root in ("self", "oldSelf"))
    return f"{in_new} ? {in_old} && {is_equal} : !({in_old})"


def _fixed_rules(spec: Schema) -> list[Schema]:
    return [
        {
            "rule": _unchanged(name, spec),
            "message": f"{name} cannot change; create a new job with its own output",
            "fieldPath": f".{name}",
        }
        for name in FIXED
    ]


def _while_idle_rules(spec: Schema) -> list[Schema]:
    """These go at the schema's root, which is the only place where a rule sees both spec and status."""
    idle = "!has(oldSelf.status) || !has(oldSelf.status.phase) || oldSelf.status.phase in ['Pending', 'Suspended']"
    return [
        {
            "rule": f"({_unchanged(name, spec, 'spec.')}) || {idle}",
            "message": f"{name} can change only while the job is Pending or Suspended; set spec.suspend first",
            "fieldPath": f".spec.{name}",
        }
        for name in FIXED_WHILE_ACTIVE
    ]


def _address_rules(schemes: tuple[str, ...]) -> list[Schema]:
    """Returns the CEL rules for a URI field.

    A URI cannot be edited afterwards, so a typo in one is refused when the job is applied.
    """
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
    image_rule = {"rule": f"!self.startsWith('oci://') || self.matches(r'^{IMAGE}$')", "message": IMAGE_FORM}
    for section in ("model", "teacher"):
        spec["properties"][section]["properties"]["uri"].setdefault(RULES, []).append(image_rule)
    targets = spec["properties"]["output"]["properties"]["publish"]
    targets["x-kubernetes-list-type"] = "set"
    targets[RULES] = [{"rule": f"self.all(target, target.matches(r'^(?:{TARGET})$'))", "message": TARGET_FORM}]
    mix = spec["properties"]["dataset"]["properties"]["mix"]
    mix["items"]["properties"]["uri"][RULES] = _address_rules(SCHEMES["dataset", "uri"])
    spec[RULES] += _fixed_rules(spec)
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
        RULES: _while_idle_rules(spec),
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
