"""The documents of a YAML or JSON file, read as kubectl reads them."""

import io
import re
import sys
from collections.abc import Hashable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import yaml

from finetune_api.manifest_errors import invalid
from finetune_api.text_encoding import OtherCodePage, detect_encoding

MAX_MANIFEST_BYTES = 4 * 2**20
STANDARD_INPUT = Path("-")
_NODE_BYTES = 32
"""The size that each YAML node counts for besides its text, so that aliases of empty values add up too."""
_MISPLACED_NO_BREAK_SPACE = re.compile(r"^[ -]*(?:[a-z][\w./-]*:)?\xa0", re.MULTILINE)


class _Loader(yaml.SafeLoader):
    """Reads scalars as kubectl does, and refuses a key that is given twice."""

    overridden: list[str] | None = None
    """If this is a list, the last of two equal keys counts, and the earlier one is added here."""

    def construct_document(self, node: yaml.Node) -> Any:
        """Refuses a document whose aliases expand too far.

        With nested aliases, a few hundred bytes can be gigabytes.
        """
        sizes: dict[yaml.Node, int] = {}
        expanded = _expanded_size(node, sizes)
        if expanded - sum(map(_own_size, sizes)) > MAX_MANIFEST_BYTES:
            problem = f"its aliases expand to more than {MAX_MANIFEST_BYTES >> 20} MiB; write the values out"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return super().construct_document(node)

    def construct_number(self, node: yaml.ScalarNode) -> float:
        """Reads a float, but returns a whole number as an int, so that a count may be written as 1e6."""
        number = self.construct_yaml_float(node)
        return int(number) if number.is_integer() else number

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in lines:
                    if self.overridden is None:
                        raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                    self.overridden.append(f"{key.value} on line {lines[key.value]}")
                lines[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


def _own_size(node: yaml.Node) -> int:
    return _NODE_BYTES + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)


def _expanded_size(node: yaml.Node, sizes: dict[yaml.Node, int]) -> int:
    if node not in sizes:
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
        sizes[node] = _own_size(node) + sum(_expanded_size(child, sizes) for child in children)
    return sizes[node]


# PyYAML wants a dot and a signed exponent in a float, so it would read 2e-5 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_documents(path: Path, overridden: list[str] | None = None) -> list[Any]:
    """A key that is given twice is refused, unless there is a list `overridden` in which to report it."""
    try:
        with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as file:
            content = file.read(MAX_MANIFEST_BYTES + 1)
    except OSError as error:
        raise invalid(f"cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_MANIFEST_BYTES:
        raise invalid(f"{path} is larger than {MAX_MANIFEST_BYTES >> 20} MiB, so it is not a manifest")
    try:
        text = _decode(content)
        _refuse_no_break_spaces(text)
        if text.lstrip().startswith("{"):
            # JSON may be indented with tabs, which YAML forbids. It has no raw tabs inside its strings.
            text = text.replace("\t", " ")
        loader = _Loader(text)
        loader.overridden = overridden
        documents = []
        while loader.check_data():  # type: ignore[no-untyped-call]
            documents.append(loader.get_data())
        return documents
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise invalid(f"{path}, line {line}: {error.problem}{advice}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise invalid(f"{path} is not YAML: {error}") from error


def read_value(text: str, field: str) -> Any:
    """Parses a value that was typed on the command line as YAML."""
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise invalid(f"{text!r:.80} is not a YAML value, such as 3, true, [a, b] or {{a: b}}", field) from error


def _decode(content: bytes) -> str:
    """Decodes a manifest. Bytes that cannot be decoded are allowed in a comment, but refused in a key or a value."""
    try:
        encoding = detect_encoding(io.BytesIO(content)) or "utf-8"
    except OtherCodePage:
        encoding = "ascii"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError:
        text = content.decode(encoding, "replace")
    for token in yaml.scan(text):
        if isinstance(token, yaml.ScalarToken) and "\ufffd" in token.value:
            problem = "this text is damaged or in an unknown encoding; save the file as UTF-8"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=token.start_mark)
    return text


def _refuse_no_break_spaces(text: str) -> None:
    """Text from a web page may have them in its indentation or after a key, where YAML reads them as letters."""
    suspects = [found.end() - 1 for found in _MISPLACED_NO_BREAK_SPACE.finditer(text)]
    with suppress(yaml.YAMLError):  # Loading reports any error that such a space does not explain.
        for token in yaml.scan(text) if suspects else ():
            if isinstance(token, yaml.ScalarToken) and not token.plain:  # It is in quotes, or a block of text.
                suspects = [index for index in suspects if not token.start_mark.index <= index < token.end_mark.index]
    if suspects:
        problem = "a no-break space (U+00A0) stands where YAML needs an ordinary space; replace it"
        mark = yaml.Mark("", suspects[0], text.count("\n", 0, suspects[0]), 0, None, 0)
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
