"""The volumes that a job's URIs name, and where they are mounted."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from finetune_api.assignment import CLAIMS_FOLDER, IMAGE_ID_FILE, STOP_FILE
from finetune_api.named_models import named_models
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.status import Stage
from finetune_api.uris import Scheme, parse_uri
from finetune_operator.inputs.records import IMAGE_ANNOTATION, STOP_ANNOTATION, Body, ClaimRecord
from finetune_operator.placement.disk import SCRATCH

# The downward API updates these files in a running pod. The operator uses them to pass the image's digest and the
# request to stop.
_ANNOTATION_FILES = [
    {"path": file.name, "fieldRef": {"fieldPath": f"metadata.annotations['{annotation}']"}}
    for file, annotation in ((IMAGE_ID_FILE, IMAGE_ANNOTATION), (STOP_FILE, STOP_ANNOTATION))
]
ANNOTATIONS_VOLUME = {"name": "finetune-annotations", "downwardAPI": {"items": _ANNOTATION_FILES}}
ANNOTATIONS_MOUNT = {"name": "finetune-annotations", "mountPath": str(IMAGE_ID_FILE.parent), "readOnly": True}
REGISTRY_VOLUME = "finetune-registry"
DOCKER_CONFIG = "/mnt/finetune/registry"


@dataclass(frozen=True)
class VolumeUse:
    """A claim or ConfigMap, the spec field that names it, and whether the job writes to it."""

    name: str
    field: str
    written: bool = False


def _volumes_named(spec: FineTuneJobSpec, scheme: Scheme) -> dict[str, VolumeUse]:
    addresses = (
        ("spec.output.uri", spec.output.uri, True),
        ("spec.model.cacheUri", spec.model.cache_uri, True),
        *((field, model.uri, False) for field, model in named_models(spec).items()),
        *((field, source.uri, False) for field, source in spec.dataset.training_sources().items()),
        ("spec.dataset.evalUri", spec.dataset.eval_uri, False),
        ("spec.code.uri", spec.code.uri if spec.code else None, False),
        ("spec.model.chatTemplate", spec.model.template_address, False),
    )
    uses: dict[str, VolumeUse] = {}
    for field, address, written in addresses:  # The written ones come first, so their mounts are writable.
        if address and (uri := parse_uri(address)).scheme == scheme:
            uses.setdefault(uri.root, VolumeUse(uri.root, field, written))
    return uses


def all_claims(spec: FineTuneJobSpec) -> dict[str, VolumeUse]:
    declared = {name: VolumeUse(name, "spec.pod.volumes") for name in spec.pod.claim_volumes}
    return declared | _volumes_named(spec, "pvc")


def output_capacity(spec: FineTuneJobSpec, claims: Iterable[ClaimRecord]) -> int | None:
    """Returns the stated capacity of the claim that the output's address names."""
    output = parse_uri(spec.output.uri)
    return next((claim.capacity for claim in claims if (output.scheme, output.root) == ("pvc", claim.name)), None)


def claim_folders(spec: FineTuneJobSpec) -> dict[str, str]:
    """Returns where each claim is mounted, including those added for the base of an adapter or a checkpoint."""
    paths = (PurePosixPath(mount.mount_path) for mount in spec.pod.volume_mounts)
    added = [path.name for path in paths if path.parent == CLAIMS_FOLDER]
    return {name: str(CLAIMS_FOLDER / name) for name in (*_volumes_named(spec, "pvc"), *added)}


def config_map_folders(spec: FineTuneJobSpec) -> dict[str, str]:
    return {name: f"/mnt/finetune/configmaps/{name}" for name in _volumes_named(spec, "configmap")}


def volumes_and_mounts(spec: FineTuneJobSpec, stage: Stage) -> tuple[list[Body], list[Body]]:
    volumes = [volume.to_wire() for volume in spec.pod.volumes]
    mounts = [mount.to_wire() for mount in spec.pod.volume_mounts]

    def add(name: str, source: Body | None, path: str, *, written: bool) -> None:
        if source is not None:
            volumes.append({"name": name} | source)
        mounts.append({"name": name, "mountPath": path, "readOnly": not written})

    taken = {mount.mount_path.rstrip("/") for mount in spec.pod.volume_mounts}
    for name, path, medium in (("finetune-scratch", SCRATCH, ""), ("finetune-shm", "/dev/shm", "Memory")):
        if path not in taken:
            add(name, {"emptyDir": {"medium": medium}}, path, written=True)

    if spec.registry_secret and stage != "train":
        items = [{"key": ".dockerconfigjson", "path": "config.json"}]
        source: Body = {"secret": {"secretName": spec.registry_secret, "items": items}}
        add(REGISTRY_VOLUME, source, DOCKER_CONFIG, written=False)

    folders, declared = claim_folders(spec), spec.pod.claim_volumes
    for index, claim in enumerate(_volumes_named(spec, "pvc").values()):
        if stage == "publish" and claim.field != "spec.output.uri":
            continue  # Publishing may be tried again long after the other claims have been deleted.
        # The kubelet never starts a pod that lists one claim as two volumes, so a declared one is reused.
        if claim.name in declared:
            add(declared[claim.name], None, folders[claim.name], written=claim.written)
        else:
            source = {"persistentVolumeClaim": {"claimName": claim.name, "readOnly": not claim.written}}
            add(f"finetune-claim-{index}", source, folders[claim.name], written=claim.written)

    for index, (name, folder) in enumerate(config_map_folders(spec).items()):
        # The volume is optional, so that preparation reports a missing ConfigMap as a missing dataset and the pod does
        # not hang.
        add(f"finetune-configmap-{index}", {"configMap": {"name": name, "optional": True}}, folder, written=False)
    return volumes, mounts
