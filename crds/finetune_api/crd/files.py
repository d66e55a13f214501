"""The generated files, by their path in the repository."""

import json

import yaml

from finetune_api.crd.definition import definition, editor_schema
from finetune_api.crd.reference import reference
from finetune_api.labels import POD_SETTINGS_ANNOTATION

_ANNOTATIONS = "  annotations:\n"


def generated_files() -> dict[str, str]:
    # The round trip through JSON keeps objects that occur twice from being written as YAML aliases.
    document = yaml.safe_dump(json.loads(json.dumps(definition())), sort_keys=False, width=120)
    crd = f"# Generated from crds/finetune_api by `make generate`. Do not edit.\n{document}"
    annotation = f'    {POD_SETTINGS_ANNOTATION}: {{{{ include "finetune.podSettings" . | quote }}}}\n'
    return {
        "crds/finetunejobs.yaml": crd,
        "charts/finetune-operator/templates/crd.yaml": crd.replace(_ANNOTATIONS, _ANNOTATIONS + annotation, 1),
        "crds/finetunejob.schema.json": json.dumps(editor_schema(), indent=1) + "\n",
        "docs/api.md": reference(),
    }
