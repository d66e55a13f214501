"""The planner's view of a cluster, read from the cluster itself or from a saved list of nodes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import yaml
from pydantic import ValidationError

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_cli.cluster.api import Api, ClusterError, Object
from finetune_cli.output import print_warning
from finetune_operator.inputs.records import ClaimRecord, node_terms
from finetune_operator.manifests.volumes import all_claims
from finetune_operator.placement import Fleet, PlacementSettings

MAX_NODES_FILE_BYTES = 256 * 2**20
_OPERATOR_LABEL = "app.kubernetes.io/name=finetune-operator"
_SETTINGS_KEY = "settings.json"


def fleet_from_file(path: Path) -> Fleet:
    fleet = Fleet(PlacementSettings())
    try:
        if path.stat().st_size > MAX_NODES_FILE_BYTES:
            raise JobError(Reason.INVALID_SPEC, f"{path} is larger than {MAX_NODES_FILE_BYTES // 2**20} MiB")
        loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
        for document in filter(None, yaml.load_all(path.read_bytes(), loader)):
            for item in (document["items"] or ()) if "items" in document else (document,):
                if item.get("kind", "Node") != "Node":
                    raise JobError(Reason.INVALID_SPEC, f"{path} holds a {item['kind']}, where --nodes takes Nodes")
                fleet.put_node(item)
    except OSError as error:
        raise JobError(Reason.INVALID_SPEC, f"cannot read {path}: {error.strerror}") from error
    except (yaml.YAMLError, KeyError, TypeError, AttributeError) as error:
        message = f"{path} is not the output of `kubectl get nodes -o yaml` ({type(error).__name__}: {error})"
        raise JobError(Reason.INVALID_SPEC, message) from error
    return fleet


def fleet_from_cluster(api: Api) -> Fleet:
    fleet = Fleet(_operator_settings(api))
    for node in api.items("/api/v1/nodes"):
        fleet.put_node(node)
    with _if_allowed("list all pods, so every GPU counts as free"):
        for pod in api.items("/api/v1/pods", fieldSelector="status.phase!=Succeeded,status.phase!=Failed"):
            fleet.put_pod(pod)
    return fleet


class Storage(NamedTuple):
    """How a job's claims limit its nodes."""

    volumes: list[list[Object]]
    single_node_claim: str | None


def job_storage(api: Api, spec: FineTuneJobSpec) -> Storage:
    volumes, single_node_claim = [], None
    wanted = all_claims(spec).keys()
    with _if_allowed("read the job's claims and volumes, so their reach is not counted"):
        claims = (
            [ClaimRecord.read(body) for body in api.items(api.core_path("persistentvolumeclaims"))] if wanted else []
        )
        claims = [claim for claim in claims if claim.name in wanted]
        for name in sorted(wanted - {claim.name for claim in claims}):
            print_warning(f"the claim {name} does not exist in {api.namespace}; the job would wait for it")
        single_node_claim = next((claim.name for claim in claims if not claim.shared), None)
        for claim in claims:
            if claim.volume and (terms := node_terms(api.get(f"/api/v1/persistentvolumes/{claim.volume}"))):
                volumes.append(terms)
    return Storage(volumes, single_node_claim)


def _operator_settings(api: Api) -> PlacementSettings:
    with _if_allowed("read the operator's settings, so the chart's defaults are used"):
        for config_map in api.items("/api/v1/configmaps", labelSelector=_OPERATOR_LABEL):
            if text := (config_map.get("data") or {}).get(_SETTINGS_KEY):
                try:
                    return PlacementSettings.model_validate(json.loads(text)["placement"])
                except (ValidationError, ValueError, KeyError, TypeError):
                    name = "{namespace}/{name}".format(**config_map["metadata"])
                    print_warning(f"the ConfigMap {name} holds no settings that this version understands")
        print_warning("no operator was found in the cluster, so the chart's defaults are used")
    return PlacementSettings()


@contextmanager
def _if_allowed(consequence: str) -> Iterator[None]:
    """Most users may not read the whole cluster, and a plan without those parts is still of use."""
    try:
        yield
    except ClusterError as error:
        if error.status != 403:
            raise
        print_warning(f"you may not {consequence}")
