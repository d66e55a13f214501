"""Copies spec.code into the output's .work folder, under its hash. Nothing here imports or runs that code."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.paths import is_confined
from finetune_api.reasons import Reason
from finetune_api.uris import parse_uri
from finetune_trainer.base.storage.entries import COMPLETE_MARKER, content_key, ensure_entry, is_complete, local_copy
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import resolve, work_folder
from finetune_trainer.data.sources.data_folders import list_data, output_inside

CODE_FIELD = "spec.code.uri"
MAX_CODE_FILES = 1000
MAX_CODE_BYTES = 64 * 2**20
_OWN_FOLDER = "name the .py file, or a folder that holds only the code"

CodeFiles = Mapping[str, bytes]


def read_code(assignment: Assignment) -> CodeFiles:
    """Returns the files that spec.code names, or none for a job without code."""
    if assignment.spec.code is None:
        return {}
    uri = assignment.spec.code.uri
    listing = list_data(uri, CODE_FIELD, assignment)
    names = [listing.file] if listing.file else list(filter(_is_source, listing.folder.names))
    if listing.pattern:
        raise _invalid("it is a glob; name one .py file or a folder")
    if not names:
        raise JobError(Reason.DATASET_NOT_FOUND, f"found no file at {uri}", CODE_FIELD)
    if not any(name.endswith(".py") for name in names):
        raise _invalid(f"{uri} is neither a .py file nor a folder that holds one")
    if parse_uri(uri).scheme != "hf" and output_inside(resolve(uri, assignment), assignment) is not None:
        raise _invalid(f"the output lies inside {uri}, so the code would change with every run; {_OWN_FOLDER}")
    if len(names) > MAX_CODE_FILES:
        raise _invalid(f"{uri} holds {len(names):,} files, and the limit is {MAX_CODE_FILES:,}; {_OWN_FOLDER}")
    if stray := next((name for name in names if not is_confined(name)), None):
        raise _invalid(f"{uri} holds {stray!r}, which is not a path inside it; delete that object")
    try:
        with named_storage_errors(CODE_FIELD):
            if (size := sum(map(listing.folder.size, names))) > MAX_CODE_BYTES:
                problem = f"{uri} holds {size / 2**20:,.1f} MiB, and the limit is {MAX_CODE_BYTES // 2**20} MiB"
                raise _invalid(f"{problem}; {_OWN_FOLDER}, and put large files on a volume in spec.pod.volumes")
            contents = [file.read_bytes() for file in listing.folder.fetch(names)]
    except FileNotFoundError as error:
        raise JobError(Reason.DATASET_NOT_FOUND, f"{error}; it may be a broken link", CODE_FIELD) from error
    # The hub lists a single file by its path in the repository, but its module is named after the file alone.
    return {Path(listing.file).name: contents[0]} if listing.file else dict(zip(names, contents, strict=True))


def write_code(files: CodeFiles, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def store_code(files: CodeFiles, assignment: Assignment) -> str | None:
    """Returns the code's hash, or None for a job without code."""
    if not files:
        return None
    code_hash = hash_of_code(files)
    entry = code_entry(assignment, code_hash)
    with named_storage_errors("spec.output.uri", writing=True):
        ensure_entry(entry, lambda folder: write_code(files, folder), code_is_intact)
        if not code_is_intact(entry):  # On S3, building the entry again does not remove a file that was added to it.
            message = f"{entry} holds files that are not in spec.code; delete that folder"
            raise JobError(Reason.OUTPUT_CONFLICT, message, "spec.output.uri")
    return code_hash


def code_entry(assignment: Assignment, code_hash: str) -> UPath:
    return work_folder(assignment) / "code" / code_hash


def code_is_intact(entry: UPath) -> bool:
    """Whether the entry holds exactly the files of its hash. An added file, even a .pyc, could change what runs."""
    if not is_complete(entry):
        return False
    folder = local_copy(entry)
    files = (file for file in folder.rglob("*") if file.is_file() and file != folder / COMPLETE_MARKER)
    return hash_of_code({file.relative_to(folder).as_posix(): file.read_bytes() for file in files}) == entry.name


def hash_of_code(files: CodeFiles) -> str:
    return content_key({name: hashlib.sha256(content).hexdigest() for name, content in files.items()})


def _is_source(name: str) -> bool:
    """Leaves out bytecode, S3's markers of folders, and hidden files such as .git, .env and a ConfigMap's ..data."""
    is_hidden = any(part.startswith(".") or part in ("__pycache__", "") for part in name.split("/"))
    return not is_hidden and not name.endswith(".pyc")


def _invalid(message: str) -> JobError:
    return JobError(Reason.INVALID_SPEC, message, CODE_FIELD)
