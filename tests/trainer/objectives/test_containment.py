"""An objective is named only by its own folder, its part of the spec, and the status fields that it has."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
SOURCES = ("crds/finetune_api", "operator", "trainer_image", "cli")
OWN_FOLDER = "trainer_image/finetune_trainer/objectives/preference/"
# These map other tools' names for objectives to the spec, so they write a manifest as a user would.
RECIPE_TABLES = ("cli/finetune_cli/recipes/axolotl.py", "cli/finetune_cli/recipes/llama_factory.py")
# "Preference pairs" are not in this list: they are a shape of data, which the readers recognise in order to refuse it.
NAMES = re.compile(
    r"(?i:(?<![a-z])(dpo|simpo|orpo)(?![a-z])|reward[_ ]?(accuracy|margin)|reference[_ ]?(percent|logprobs|model)"
    r"|scoring the reference|uses_reference|reference\.npz)"
    r"|Preference(Spec)?\b|PREFERENCE_|[\"']preference[\"']|(training|objectives)\.preference"
)


def mentions(names, outside):
    files = [path for folder in SOURCES for pattern in ("*.py", "*.jinja") for path in (ROOT / folder).rglob(pattern)]
    found = {str(path.relative_to(ROOT)): {match[0] for match in names.finditer(path.read_text())} for path in files}
    return {path: own for path, own in found.items() if own and not path.startswith(outside)}


def test_nothing_else_names_grpo():
    own = ("trainer_image/finetune_trainer/objectives/reinforcement/", "crds/finetune_api/spec/", *RECIPE_TABLES)

    assert mentions(re.compile("(?i)grpo|reinforcement"), outside=own) == {}


def test_nothing_else_names_distillation():
    own = ("trainer_image/finetune_trainer/objectives/distillation/", "crds/finetune_api/spec/")

    assert mentions(re.compile("(?i)distillation"), outside=own) == {}


def test_nothing_else_names_preference_tuning():
    elsewhere = mentions(NAMES, outside=(OWN_FOLDER, *RECIPE_TABLES))

    assert elsewhere.pop("trainer_image/finetune_trainer/output/foreign_files.py") == {"reference.npz"}
    # A reward model is trained on the same rows.
    assert elsewhere.pop("trainer_image/finetune_trainer/objectives/reward/encoder.py") == {"objectives.preference"}
    # Kubernetes has a key of that name in a pod's node affinity.
    assert elsewhere.pop("operator/finetune_operator/manifests/pod.py") == {'"preference"'}
    assert elsewhere.keys() == {"crds/finetune_api/spec/training.py", "crds/finetune_api/progress.py"}, elsewhere
