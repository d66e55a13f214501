"""Finds a quantized checkpoint's scheme, and the stored tensors that make up each weight. It needs no torch."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

from finetune_api.errors import JobError
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_files import StoredTensor, unsupported

Method = Literal["bitsandbytes", "fp8", "mxfp4", "compressed-tensors"]
Parts = dict[str, str]
"""The names of a quantized weight's stored tensors, keyed by the suffix that each adds to the weight's name."""

QUANTIZATION_CONFIG = "quantization_config"

_BITSANDBYTES_PARTS = r"\.(absmax|quant_map|nested_absmax|nested_quant_map|quant_state\.bitsandbytes__(nf4|fp4))"
_PARTS: dict[Method, re.Pattern[str]] = {
    "bitsandbytes": re.compile(rf"(.+?)({_BITSANDBYTES_PARTS})"),
    "fp8": re.compile(r"(.+(?:\.weight|_proj))(_scale_inv|_scale)"),
    "mxfp4": re.compile(r"(.+_proj)(_blocks|_scales)"),
    "compressed-tensors": re.compile(r"(.+\.weight)(_packed|_scale|_shape|_zero_point|_g_idx|_global_scale)"),
}
_FOR_ACTIVATIONS = re.compile(
    r".*(activation_scale|\.(input|output|[qkv]|kv)_(global_)?(scale|zero_point))",
)
"""The scales and zero points for activations. They are ignored, because training computes in its own precision."""
_COMPRESSED_FORMATS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_STORAGE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_OUTPUT_PROJECTION = re.compile(r"(down|out|o)_proj\.|\.(w2|fc2|dense|dense_4h_to_h)\.")


class Scheme(NamedTuple):
    method: Method
    settings: dict[str, Any]

    @property
    def weight_settings(self) -> list[dict[str, Any]]:
        """The weight quantization settings of each of compressed-tensors' config groups."""
        groups = (self.settings.get("config_groups") or {}).values()
        return [group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")]

    @property
    def block_shapes(self) -> list[list[int]]:
        """The shapes of the weight blocks that have one scale each, where the settings give them."""
        shapes = [self.settings.get("weight_block_size")]
        for weights in self.weight_settings:
            shapes += [weights.get("block_structure"), weights.get("group_size") and [1, weights["group_size"]]]
        return [shape for shape in shapes if isinstance(shape, list) and min(shape) > 0]


def find_scheme(config: ModelConfig) -> Scheme | None:
    """Returns the quantization scheme, or None for an unquantized checkpoint. Refuses one that cannot be read."""
    settings = config.values.get(QUANTIZATION_CONFIG)
    if not settings:
        return None
    settings = settings if isinstance(settings, dict) else {}
    method = settings.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in settings else None)
    if method not in _PARTS:
        raise _refused(f"{method!s:.60}" if method else "a method that its config does not name")
    if method == "bitsandbytes" and not settings.get("load_in_4bit"):
        raise _refused("bitsandbytes in 8 bits")
    scheme = Scheme(method, settings)
    if method == "compressed-tensors":
        _check_compressed(scheme)
    return scheme


def _check_compressed(scheme: Scheme) -> None:
    settings = scheme.settings
    groups = [group for group in (settings.get("config_groups") or {}).values() if isinstance(group, dict)]
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    formats = [settings.get("format"), *(group["format"] for group in groups if group.get("format"))]
    for name in formats if sparsity == "dense" else [sparsity]:
        if name not in _COMPRESSED_FORMATS:
            raise _refused(f"compressed-tensors in the format {name!s:.60}")
    if settings.get("transform_config"):
        raise _refused("compressed-tensors, after a rotation")
    for weights in scheme.weight_settings:
        if weights.get("num_bits") not in (4, 8):
            raise _refused(f"compressed-tensors in {weights.get('num_bits')!s:.10} bits")


def quantized_weights(scheme: Scheme, names: Collection[str]) -> dict[str, Parts]:
    """Returns the parts of each quantized weight, keyed by the name that it has in an unquantized checkpoint."""
    weights: dict[str, Parts] = {}
    for name in names:
        if part := _PARTS[scheme.method].fullmatch(name):
            weights.setdefault(part[1], {})[part[2]] = name
    for name, parts in weights.items():
        if name in names:
            parts[""] = name
    return weights


def unquantized_names(scheme: Scheme, names: Collection[str]) -> list[str]:
    parts = {part for own in quantized_weights(scheme, names).values() for part in own.values()}
    return [name for name in names if name not in parts and not _FOR_ACTIVATIONS.fullmatch(name)]


def never_quantized(scheme: Scheme, names: Collection[str]) -> list[str]:
    """Returns the tensors that a 4-bit bitsandbytes checkpoint leaves unquantized, often as 4 bits harm them most.

    Every other loader of the checkpoint keeps them unquantized, so an adapter has to be trained on them that way too.
    """
    return unquantized_names(scheme, names) if scheme.method == "bitsandbytes" else []


def check_tensors(scheme: Scheme | None, tensors: Mapping[str, StoredTensor]) -> None:
    """Refuses quantized tensors that the scheme does not explain.

    Read as plain values, they would load without an error, and the model would be noise.
    """
    for name in unquantized_names(scheme, tensors) if scheme else tensors:
        dtype, is_matrix = tensors[name].dtype, len(tensors[name].shape) > 1
        if dtype.startswith(("F8", "F4")) or (dtype in ("U8", "I8") and is_matrix and name.endswith("weight")):
            raise _refused(f"a method that its config does not explain ({name:.100} is {dtype})")
    if scheme is None:
        return
    for name, parts in quantized_weights(scheme, tensors).items():
        if not _is_complete(scheme.method, {part: tensors[stored].dtype for part, stored in parts.items()}):
            raise _refused(f"{scheme.method}, but not in its usual form (see {name:.100})")


def _is_complete(method: Method, dtypes: dict[str, str]) -> bool:
    """Returns whether a weight has all the parts that the method needs. `dtypes` gives the dtype of each part."""
    if method == "bitsandbytes":
        return {"", ".absmax", ".quant_map"} <= dtypes.keys() and any("quant_state" in part for part in dtypes)
    if method == "mxfp4":
        return dtypes == {"_blocks": "U8", "_scales": "U8"}
    if method == "fp8":
        return dtypes.get("", "").startswith("F8_E")
    is_packed = dtypes.get("_packed") == "U8" or (dtypes.get("_packed") == "I32" and "_shape" in dtypes)
    return "_scale" in dtypes and (is_packed or dtypes.get("", "").startswith(("F8_E", "I8")))


def estimated_shapes(scheme: Scheme, shapes: Mapping[str, list[int]], hidden: int | None) -> dict[str, list[int]]:
    """Estimates the shapes of the unquantized checkpoint from the files' headers. They are used to size a job."""
    plain = {name: shapes[name] for name in unquantized_names(scheme, shapes)}
    for name, parts in quantized_weights(scheme, shapes).items():
        own = {part: shapes[stored] for part, stored in parts.items()}
        if "_blocks" in own:
            *experts, outputs, blocks, block_bytes = own["_blocks"]
            plain[name] = [*experts, 2 * blocks * block_bytes, outputs]
        elif "_packed" in own:
            bits = min((weights["num_bits"] for weights in scheme.weight_settings), default=4)
            plain[name] = [*own["_packed"][:-1], own["_packed"][-1] * (32 // bits if "_shape" in own else 2)]
        elif scheme.method == "bitsandbytes" and "" in own:
            item_bytes = _STORAGE_BYTES.get(scheme.settings.get("bnb_4bit_quant_storage", ""), 1)
            plain[name] = _matrix_of(name, 2 * item_bytes * math.prod(own[""]), hidden or 1)
        elif "" in own:
            plain[name] = own[""]
    return plain


def _matrix_of(name: str, size: int, hidden: int) -> list[int]:
    """Guesses the shape of a matrix that bitsandbytes stores flat.

    Nearly every layer either reads or writes the residual stream, so one side is usually the hidden size.
    """
    side = math.gcd(size, hidden)
    return [side, size // side] if _OUTPUT_PROJECTION.search(name) else [size // side, side]


def _refused(how: str) -> JobError:
    known = "bitsandbytes in 4 bits, FP8, MXFP4 or compressed-tensors"
    return unsupported(f"its weights are quantized with {how}; name the unquantized model, or one in {known}")
