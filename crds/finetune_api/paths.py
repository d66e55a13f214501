"""Guards against path traversal in the paths that come from a stored file or from a listing."""

from typing import Annotated

from pydantic import AfterValidator


def is_confined(path: str) -> bool:
    """Returns whether `path` stays below its folder. A backslash counts as a separator, as it does on Windows."""
    parts = path.replace("\\", "/").split("/")
    return "\0" not in path and "://" not in path and all(part not in ("", ".", "..") for part in parts)


def confined(path: str) -> str:
    if not is_confined(path):
        raise ValueError(f"{path!r} is not a path inside its folder")
    return path


ConfinedPath = Annotated[str, AfterValidator(confined)]
