"""A checkpoint's tensors in each format: any layout reads them, and nothing in them runs or leads elsewhere."""

import io
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from upath import UPath

from finetune_api.errors import JobError
from finetune_trainer.base.mesh import new_host_axis
from finetune_trainer.output.checkpoints.shards import StoredTensors, write_shards
from finetune_trainer.output.tensors import local_shard
from support.crafted import WritesMarker
from support.ranks import run_ranks

FORMAT_1 = Path(__file__).parent / "format_1/full-output/checkpoints/step-00000002-attempt-1"
WHOLE = {
    "uneven": torch.arange(35.0).view(7, 5),
    "one row": torch.arange(4.0).view(1, 4),
    "experts": torch.arange(60.0).view(5, 3, 4).bfloat16(),
    "step": torch.tensor(3.0),
}


def laid_out(tensors, mesh_shape, placements):
    mesh = init_device_mesh("cpu", mesh_shape)
    return {
        name: distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None) if tensor.ndim else tensor.clone()
        for name, tensor in tensors.items()
    }


def write_and_read_in_other_layouts(folder):
    peers = new_host_axis()
    write_shards(folder, laid_out(WHOLE, (2, 2), [Replicate(), Shard(0)]), peers)
    for layout in [((4,), [Shard(0)]), ((2, 2), [Shard(1), Shard(0)]), ((4,), [Replicate()])]:
        found = laid_out({name: torch.full_like(tensor, -1) for name, tensor in WHOLE.items()}, *layout)
        StoredTensors(folder).load_into(found, peers)
        for name, expected in laid_out(WHOLE, *layout).items():
            assert torch.equal(local_shard(found[name]), local_shard(expected)), (name, layout, dist.get_rank())


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = UPath(tmp_path_factory.mktemp("checkpoint"))
    run_ranks(4, write_and_read_in_other_layouts, folder)
    return folder


def test_every_value_is_stored_once_in_safetensors_and_is_read_in_any_layout(written):
    shards = [f"shard-0000{rank}.safetensors" for rank in range(4)]
    assert sorted(file.name for file in written.iterdir()) == [*shards, "shards.json"]
    sizes = [sum(tensor.numel() for tensor in load_file(str(written / shard)).values()) for shard in shards]
    assert sum(sizes) == sum(tensor.numel() for tensor in WHOLE.values())
    assert all(sizes)
    torch.testing.assert_close({name: StoredTensors(written).read(name) for name in WHOLE}, WHOLE, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda shards: shards[0].__setitem__(0, "../other.safetensors"), "not a path inside its folder"),
        (lambda shards: shards.pop(), "do not add up to uneven"),
        (lambda shards: shards[0].__setitem__(0, shards[1][0]), "uneven is not what shards.json says"),
    ],
)
def test_an_index_that_does_not_describe_its_files_is_refused(written, tmp_path, change, problem):
    folder = shutil.copytree(written.path, tmp_path / "step")
    index = json.loads((folder / "shards.json").read_text())
    change(index["tensors"]["uneven"]["shards"])
    (folder / "shards.json").write_text(json.dumps(index))

    with pytest.raises(JobError, match=problem):
        StoredTensors(UPath(folder)).read("uneven")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_format_1_gives_the_values_that_torch_reads():
    stored = StoredTensors(UPath(FORMAT_1))
    found = {name: stored.read(name) for name in stored.names}
    expected = {name: torch.empty_like(tensor) for name, tensor in found.items()}
    dcp.load(expected, checkpoint_id=FORMAT_1, no_dist=True)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def call_in_the_metadata(folder, metadata, marker):
    metadata.planner_data = WritesMarker(marker)


def call_in_a_shard(folder, metadata, marker):
    torch.save(WritesMarker(marker), content := io.BytesIO())
    (folder / "__0_0.distcp").write_bytes(content.getvalue())
    for stored in metadata.storage_data.values():
        stored.relative_path, stored.offset, stored.length = "__0_0.distcp", 0, len(content.getvalue())


def shards_elsewhere(folder, metadata, marker):
    for stored in metadata.storage_data.values():
        stored.relative_path = str(FORMAT_1 / stored.relative_path)


@pytest.mark.parametrize(
    ("craft", "problem"),
    [
        (call_in_the_metadata, "could run code"),
        (call_in_a_shard, "could run code"),
        (shards_elsewhere, "not a path inside its folder"),
    ],
)
def test_anything_else_in_format_1_is_refused_and_does_not_run(tmp_path, craft, problem):
    folder, marker = shutil.copytree(FORMAT_1, tmp_path / "step"), tmp_path / "marker"
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    craft(folder, metadata, marker)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))

    with pytest.raises(JobError, match=problem):
        StoredTensors(UPath(folder)).read(min(metadata.state_dict_metadata))
    assert not marker.exists()


def test_format_1_opens_as_debians_python_pickled_it(tmp_path, monkeypatch):
    folder = shutil.copytree(FORMAT_1, tmp_path / "step")
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    encoding = dcp.metadata._MEM_FORMAT_ENCODING
    monkeypatch.setattr(encoding, "__reduce_ex__", lambda member, _: (getattr, (encoding, member.name)))
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert b"getattr" in (folder / ".metadata").read_bytes()

    name = min(metadata.state_dict_metadata)
    assert torch.equal(StoredTensors(UPath(folder)).read(name), StoredTensors(UPath(FORMAT_1)).read(name))
