"""`finetune nodes`: the GPU pools as the operator sees them."""

from typing import TYPE_CHECKING, Any

from finetune_cli.cluster.options import Connection, NodesFile, connected
from finetune_cli.options import Format, OutputFormat
from finetune_cli.output import emit, print_table, print_warning

if TYPE_CHECKING:
    from finetune_operator.placement import Fleet
    from finetune_operator.placement.pools import Pool

_COLUMNS = {
    "GPU": "gpu",
    "ARCHITECTURE": "architecture",
    "MEMORY": "memory",
    "NODES": "nodes",
    "GPUS": "gpus",
    "FREE": "free",
    "RESOURCE": "resourceName",
    "NETWORK": "network",
    "ATTENTION": "attention",
    "PRECISION": "precision",
    "IMAGE": "image",
    "NOTES": "notes",
}


@connected
def nodes(connection: Connection, nodes_file: NodesFile = None, output: OutputFormat = Format.TEXT) -> None:
    """List the GPU pools, with the attention kernel, precision and image that a job would get on each."""
    from finetune_cli.cluster.inventory import fleet_from_cluster, fleet_from_file, operator_settings

    if nodes_file:
        fleet = fleet_from_file(nodes_file)
    else:
        cluster = connection.open().cluster
        fleet = fleet_from_cluster(cluster, operator_settings(cluster))
    pools = [_describe(pool, fleet) for pool in fleet.pools if pool.kind.gpu]
    if output != Format.TEXT:
        emit({"pools": pools}, output)
    elif pools:
        rows = [[_cell(pool[key]) for key in _COLUMNS.values()] for pool in pools]
        print_table([list(_COLUMNS), *rows])
    else:
        print_warning(
            f"no GPUs are allocatable on the {len(fleet.nodes)} nodes; is a device plugin or DRA driver installed?"
        )


def _cell(value: object) -> object:
    if isinstance(value, list):
        return "; ".join(value)
    return "-" if value is None else value


def _describe(pool: "Pool", fleet: "Fleet") -> dict[str, Any]:
    from finetune_api.spec.hardware import RuntimeSpec
    from finetune_api.spec.pod import PodSpec
    from finetune_operator.placement.candidates import Limits, constraints_of
    from finetune_operator.placement.numerics import choose_numerics
    from finetune_operator.placement.quantities import GIB

    kind, gpu = pool.kind, pool.kind.gpu
    assert gpu is not None
    selection = pool.select(constraints_of(pool, PodSpec(), fleet, Limits()))
    numerics = choose_numerics(RuntimeSpec(), None, gpu)
    problem = kind.unusable or kind.unsuitable
    declared = kind.declared and f"declared pool {kind.declared}"
    claimed = kind.claim and f"DRA class {kind.claim.device_class_name}"
    notes = (declared, claimed, gpu.sharing, problem, selection.exclusions())
    networks = {str(node.network) if node.network else "tcp" for node in pool.nodes.values()}
    return {
        "pool": pool.id,
        "vendor": gpu.vendor,
        "gpu": gpu.name,
        "architecture": gpu.architecture,
        "memory": f"{gpu.memory / GIB:.0f}Gi" if gpu.memory else None,
        "nodes": len(pool.nodes),
        "gpus": pool.gpus,
        "free": sum(free * number for free, number in pool.free_gpus(selection).items()),
        "resourceName": kind.resource,
        "network": sorted(networks),
        "attention": numerics.attention,
        "precision": numerics.precision,
        "image": None if problem else fleet.settings.images.reference(kind.image),
        "notes": [note for note in notes if note],
    }
