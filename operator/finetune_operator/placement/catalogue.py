"""The known GPU models, and finding one by name, PCI id or instance type."""

import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Annotated, Literal

import yaml
from pydantic import Field

from finetune_api.base import ApiModel
from finetune_operator.placement.quantities import GIB

GpuVendor = Literal["nvidia", "amd"]
GpuArchitecture = Annotated[str, Field(pattern=r"^(sm_\d{2,3}|gfx[0-9a-f]{3,4})$")]


class GpuModel(ApiModel):
    """One entry of the catalogue; catalogue.yaml explains the fields."""

    name: str = Field(pattern=r"^[A-Za-z0-9][-\w. ]{0,62}$")
    architecture: GpuArchitecture
    memory_gib: float = Field(gt=0, alias="memoryGiB")
    tflops: float | None = Field(default=None, gt=0)
    link_gbps: float | None = Field(default=None, gt=0, alias="linkGBps")
    cpu: Literal["amd64", "arm64"] = "amd64"
    aliases: tuple[str, ...] = ()
    device_ids: tuple[str, ...] = ()
    compute_units: int | None = Field(default=None, ge=1)
    instance_families: tuple[str, ...] = ()

    @property
    def vendor(self) -> GpuVendor:
        return "nvidia" if self.architecture.startswith("sm_") else "amd"

    @property
    def memory(self) -> int:
        return int(self.memory_gib * GIB)


def words(name: str) -> frozenset[str]:
    """Splits a name into words. Names are compared by whole words, so that A10 is not A100 and H200 is not GH200."""
    return frozenset(re.findall(r"[A-Z0-9]+", name.upper()))


@cache
def _built_in() -> tuple[GpuModel, ...]:
    entries = yaml.safe_load(files(__package__).joinpath("catalogue.yaml").read_text())
    return tuple(GpuModel.model_validate(entry) for entry in entries)


class Catalogue:
    def __init__(self, additions: Sequence[GpuModel] = ()) -> None:
        self._models = (*additions, *_built_in())
        self._aliases: list[tuple[frozenset[str], GpuModel]] = []
        for model in self._models:
            names = model.aliases or (model.name,)
            self._aliases += [(words(name), model) for name in names if words(name)]
        # The alias with the most words wins. The sort is stable, so an addition wins a tie with a built-in model.
        self._aliases.sort(key=lambda pair: len(pair[0]), reverse=True)

    def by_name(self, product: str, vendor: GpuVendor | None = None) -> GpuModel | None:
        present = words(product)
        matches = (model for alias, model in self._aliases if alias <= present)
        return next((model for model in matches if vendor in (None, model.vendor)), None)

    def by_device_id(self, device_id: str) -> GpuModel | None:
        return next((model for model in self._models if device_id.lower() in model.device_ids), None)

    def by_instance_type(self, instance_type: str, vendor: GpuVendor) -> GpuModel | None:
        family, dot, _ = instance_type.partition(".")
        if not dot or family in ("BM", "VM"):  # Oracle's shapes, such as BM.GPU.H100.8, begin with these.
            # Only AWS writes family.size. The other clouds put the GPU's name into the instance type.
            return self.by_name(instance_type, vendor)
        matches = (model for model in self._models if family in model.instance_families)
        return next((model for model in matches if model.vendor == vendor), None)
