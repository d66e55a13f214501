"""Mixtures whose files hold the experts in another layout than `save_pretrained` writes."""

import pytest
import torch
from safetensors.torch import save_file

from support.architectures import load_stock
from support.exports import logits_of, tensors_in, token_job, train_for_logits
from support.images import FAMILIES, save_vision_model
from support.quantized import replace_weights

pytestmark = pytest.mark.slow

EXPERTS = {"lora": {"rank": 2, "experts": True}, "output": {"merged": True}}
_BLOCK = 16


def save_published(folder, family, layout, *, in_fp8):
    """Returns the names and shapes that the files would have without quantization."""
    sizes = {"hidden_size": 64, "moe_intermediate_size": 128}
    config = FAMILIES[family]["config"]
    tower = config["vision_config"] | {"out_hidden_size": 64}
    save_vision_model(folder, family, text_config=config["text_config"] | sizes, vision_config=tower)
    tensors = tensors_in(folder) if layout == "as saved" else load_stock(folder).state_dict()
    experts = [name for name in tensors if ".experts." in name]
    tensors = {name: (own.mT if name in experts and layout == "transposed" else own) for name, own in tensors.items()}
    tensors = {name: own.float().contiguous().clone() for name, own in tensors.items()}
    shapes = {name: own.shape for name, own in tensors.items()}
    if not in_fp8:
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        return shapes
    for name in experts:
        blocks = tensors[name].unflatten(-1, (-1, _BLOCK)).unflatten(-3, (-1, _BLOCK))
        scales = blocks.abs().amax(dim=(-3, -1), keepdim=True) / 448
        tensors[name] = (blocks / scales).reshape(shapes[name]).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales[..., 0, :, 0].contiguous()
    replace_weights(folder, tensors, {"quant_method": "fp8", "weight_block_size": [_BLOCK, _BLOCK]})
    return shapes


def assert_exported_as_published(folder, family, layout, in_fp8, sections, ranks):
    shapes = save_published(folder / "base", family, layout, in_fp8=in_fp8)
    job = token_job(folder, "job", **sections)
    logits = train_for_logits(job, ranks)

    whole = job.output / ("merged" if sections else "model")
    assert {name: own.shape for name, own in tensors_in(whole).items()} == shapes
    torch.testing.assert_close(logits_of(load_stock(whole)), logits, rtol=1e-4, atol=1e-4)
    assert all(check["weightsCompared"] and check["loadedLoss"] for check in job.record()["exportChecks"].values())


@pytest.mark.parametrize(
    ("layout", "in_fp8", "sections", "ranks"),
    [("transposed", False, {}, 2), ("transposed", True, EXPERTS | {"model": {"quantization": "nf4"}}, 1)],
)
def test_experts_are_exported_in_the_layout_of_their_base(tmp_path, layout, in_fp8, sections, ranks):
    assert_exported_as_published(tmp_path, "qwen3_vl_moe", layout, in_fp8, sections, ranks)
