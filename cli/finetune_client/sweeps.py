"""Expands a file's jobs into one set of jobs for each combination of swept values."""

import itertools
import math
import re
from collections.abc import Sequence

from finetune_api import labels
from finetune_api.manifest import Manifest
from finetune_api.manifest_errors import invalid
from finetune_api.named_models import awaited_jobs
from finetune_api.overrides import Override, check_sweep_size, overridden, override
from finetune_client.cluster import Object

_MAX_SUFFIX_LENGTH = 24
_MAX_LABEL_LENGTH = 63


def swept(manifests: Sequence[Manifest], sweeps: Sequence[Sequence[Override]]) -> list[Object]:
    """Returns the jobs of a sweep. Each gets a name and a subfolder of the output that end in its swept values."""
    check_sweep_size(len(manifests) * math.prod(map(len, sweeps)))
    fields = [values[0].field for values in sweeps]
    if repeated := next((field for field in fields if fields.count(field) > 1), None):
        raise invalid("is swept twice; give all of its values in one list", repeated)
    combinations = list(itertools.product(*sweeps))
    names = {manifest.name for manifest in manifests}
    return [
        _variant(manifest, values, suffix, names)
        for values, suffix in zip(combinations, _suffixes(combinations), strict=True)
        for manifest in manifests
    ]


def sweep_selector(manifests: Sequence[Manifest]) -> str:
    values = sorted({_label(manifest) for manifest in manifests})
    return f"{labels.SWEEP}={values[0]}" if len(values) == 1 else f"{labels.SWEEP} in ({','.join(values)})"


def _variant(manifest: Manifest, values: Sequence[Override], suffix: str, names: set[str]) -> Object:
    metadata = manifest.document.get("metadata") or {}
    if "generateName" in metadata:
        raise invalid("a sweep names its jobs itself; write a name instead", "metadata.generateName")
    name, output = f"{manifest.name}-{suffix}", manifest.document["spec"]["output"]["uri"].rstrip("/")
    changes = [override("output.uri", f"{output}/{name}")]
    for field, awaited in awaited_jobs(manifest.spec).items():
        if awaited in names:
            changes.append(override(field.removeprefix("spec."), f"job://{awaited}-{suffix}"))
    own_labels = (metadata.get("labels") or {}) | {labels.SWEEP: _label(manifest)}
    document = overridden(manifest.document, [*changes, *values])
    return document | {"metadata": metadata | {"name": name, "labels": own_labels}}


def _label(manifest: Manifest) -> str:
    return manifest.name[:_MAX_LABEL_LENGTH].rstrip("-.")


def _suffixes(combinations: Sequence[Sequence[Override]]) -> list[str]:
    """Returns a name suffix for each combination. If any would be too long, empty or repeated, all are numbered."""
    texts = ("-".join(value.text for value in values) for values in combinations)
    suffixes = [re.sub("[^a-z0-9]+", "-", text.lower()).strip("-") for text in texts]
    are_usable = len(set(suffixes)) == len(suffixes) and all(0 < len(text) <= _MAX_SUFFIX_LENGTH for text in suffixes)
    return suffixes if are_usable else [str(number) for number in range(1, len(suffixes) + 1)]
