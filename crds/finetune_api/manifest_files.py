"""The documents of a YAML or JSON file, read as kubectl reads them."""

import re
import sys
from collections.abc import Hashable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import yaml

from finetune_api.manifest_errors import invalid

MAX_MANIFEST_BYTES = 4 * 2**20
STANDARD_INPUT = Path("-")


class _Loader(yaml.SafeLoader):
    """Reads scalars as kubectl does, and refuses a key that is given twice."""

    def construct_number(self, node: yaml.ScalarNode) -> float:
        """1e6 will do for a count."""
        number = self.construct_yaml_float(node)
        return int(number) if number.is_integer() else number

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen: set[str] = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# PyYAML wants a dot and a signed exponent in a float, so it would read 2e-5 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_documents(path: Path) -> list[Any]:
    try:
        with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as file:
            content = file.read(MAX_MANIFEST_BYTES + 1)
    except OSError as error:
        raise invalid(f"cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_MANIFEST_BYTES:
        raise invalid(f"{path} is larger than {MAX_MANIFEST_BYTES >> 20} MiB, so it is not a manifest")
    try:
        text = _decode(content)
        # JSON may be indented with tabs, and has none inside its strings.
        return list(yaml.load_all(text.replace("\t", " ") if text.lstrip().startswith("{") else text, _Loader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise invalid(f"{path}, line {line}: {error.problem}{advice}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise invalid(f"{path} is not YAML: {error}") from error


def _decode(content: bytes) -> str:
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        return content.decode("utf-16")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252")
