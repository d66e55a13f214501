"""Pins what the images and the tests install to the versions in the current environment. Run by `make lock`."""

import tomllib
from collections.abc import Iterable
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

REPO = Path(__file__).parents[1]
HEADER = "# Written by `make lock` from pyproject.toml. Do not edit.\n"
# Each image gets the build of torch that suits its hardware, and with it these.
PART_OF_A_GPU_TORCH = ("cuda-", "nvidia-", "triton")


def pins(requirements: Iterable[str]) -> dict[str, str]:
    """The installed version of each requirement and of all that it needs."""
    versions: dict[str, str] = {}
    seen: set[tuple[str, str]] = set()
    pending = [Requirement(text) for text in requirements]
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        if name.startswith(PART_OF_A_GPU_TORCH):
            continue
        installed = distribution(name)
        versions[name] = Version(installed.version).public
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                needs = map(Requirement, installed.requires or [])
                pending += [need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})]
    return versions


def write(path: str, versions: dict[str, str]) -> None:
    (REPO / path).write_text(HEADER + "".join(f"{name}=={versions[name]}\n" for name in sorted(versions)))


def main() -> None:
    settings = tomllib.loads((REPO / "pyproject.toml").read_text())
    extras = settings["project"]["optional-dependencies"]
    base = settings["project"]["dependencies"] + settings["build-system"]["requires"]
    in_trainer_images = extras["trainer"] + extras["trackers"]
    write("constraints.txt", pins(base + extras["operator"] + in_trainer_images + extras["dev"] + extras["bench"]))
    write("operator/requirements.txt", pins(base + extras["operator"]))
    trainer = pins(base + in_trainer_images)
    del trainer["torch"]
    write("trainer_image/requirements.txt", trainer)


if __name__ == "__main__":
    main()
