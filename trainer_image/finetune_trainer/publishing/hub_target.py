"""Publishes a result to a repository on the Hugging Face Hub, as one commit on its main branch."""

import io
import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import IO, Any, TypeVar

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, errors, get_token
from huggingface_hub.utils.sha import git_hash

from finetune_api.errors import JobError
from finetune_api.publishing import Published
from finetune_api.reasons import Reason
from finetune_trainer.base.liveness import report_alive
from finetune_trainer.base.storage.failures import is_transient, named_storage_errors
from finetune_trainer.data.sources.hub import TOKEN_ADVICE, Repository
from finetune_trainer.output.export.folder import CARD
from finetune_trainer.output.record import RunRecord
from finetune_trainer.publishing.provenance import provenance
from finetune_trainer.publishing.result import OUTPUT_FIELD, PUBLISH_FIELD, Result, ResultFile, conflict, exported_files

logger = logging.getLogger(__name__)

_HUB_OWN_FILE = ".gitattributes"
"""The hub creates it with every repository, and edits it to track large files."""
_CREATING_PERMISSIONS = {"repo.write", "repo.contribute.write"}

T = TypeVar("T")


class _ReportingStream(io.RawIOBase):
    """Lets the hub's client, which takes only Python's own buffered files, stream a file from S3 too."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        with named_storage_errors(OUTPUT_FIELD):  # Otherwise this would pass for a failure of the hub.
            chunk = self._stream.read(len(buffer))
        buffer[: len(chunk)] = chunk
        report_alive()
        return len(chunk)


class HubTarget:
    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._name = uri.removeprefix("hf://")
        self._api = HfApi()

    def check(self, finished: RunRecord | None, *, overwrite: bool) -> None:
        """It recognises the run's own files by their sizes and the hashes of the weights, and so reads none of them."""
        commit, held = self._look()
        if commit is None and not _may_create(self._request(self._api.whoami), self._name.partition("/")[0]):
            raise self._denied("the token may not create that repository")
        own = exported_files(finished)[1] if finished else {}
        is_own = held.keys() == own.keys() and all(
            name == CARD or (file.size == own[name].size and (not file.lfs or file.lfs.sha256 == own[name].sha256))
            for name, file in held.items()
        )
        if held and not (overwrite or is_own):
            raise self._conflict(held)

    def publish(self, result: Result, *, overwrite: bool) -> Published:
        if self._look()[0] is None:
            self._request(lambda: self._api.create_repo(self._name, private=True, exist_ok=True))
        # Each try looks at the repository anew, since a commit may have been made although its answer was lost.
        return Published(uri=self._uri, commit=self._request(lambda: self._commit(result, overwrite=overwrite)))

    def _commit(self, result: Result, *, overwrite: bool) -> str | None:
        parent, held = self._contents()
        if _holds(held, result):
            return parent
        if held and not overwrite:
            raise self._conflict(held)
        # Weights of the earlier model under other names would be loaded in place of these, so nothing of it stays.
        stale = sorted(held.keys() - {file.name for file in result.files})
        with ExitStack() as streams:
            additions = [_addition(file, streams) for file in result.files]
            logger.info("Uploading %d files to %s", len(additions), self._uri)
            try:
                commit = self._api.create_commit(
                    self._name,
                    [*map(CommitOperationDelete, stale), *additions],
                    commit_message=f"Publish {result.record.name}",
                    commit_description="\n".join(f"{key}: {value}" for key, value in provenance(result.record).items()),
                    parent_commit=parent,
                ).oid
            except (RuntimeError, ValueError, OSError) as error:  # The client and Xet report a failed transfer so.
                raise _failed_transfer(error) from None
        if not _holds(self._files_at(commit), result):  # The client leaves out what a .gitignore names, for example.
            message = f"the commit {commit} of {self._uri} differs from the files that were sent; publish again"
            raise JobError(Reason.PUBLISH_FAILED, message, PUBLISH_FIELD)
        return commit

    def _look(self) -> tuple[str | None, dict[str, RepoFile]]:
        """Tries the right to write, and returns the latest commit and its files. Without a repository, it is None."""
        if not get_token():
            raise self._denied("there is no token")
        commit, held = self._request(self._contents)
        if commit:
            self._request(lambda: self._api.auth_check(self._name, write=True))
        return commit, held

    def _contents(self) -> tuple[str | None, dict[str, RepoFile]]:
        try:
            commit = self._api.repo_info(self._name).sha
        except errors.RepositoryNotFoundError:
            return None, {}
        return commit, self._files_at(commit) if commit else {}

    def _files_at(self, commit: str) -> dict[str, RepoFile]:
        tree = self._api.list_repo_tree(self._name, recursive=True, revision=commit)
        return {entry.path: entry for entry in tree if isinstance(entry, RepoFile) and entry.path != _HUB_OWN_FILE}

    def _request(self, request: Callable[[], T]) -> T:
        """Retries as reading from the hub does, but words a failure as one of publishing."""

        def refusing() -> T:
            try:
                return request()
            except errors.HFValidationError as error:
                raise JobError(Reason.INVALID_SPEC, f"{error} Choose another name", PUBLISH_FIELD) from error
            except errors.HfHubHTTPError as error:
                status = error.response.status_code
                if is_transient(status):
                    raise
                if status in (401, 403):
                    raise self._denied(f"the hub refused the token (HTTP {status})") from None
                if status == 412:
                    raise conflict(self._uri, "a commit that was made during the upload") from None
                problem = f"the hub refused {self._uri} (HTTP {status}: {error.server_message!r:.300})"
                raise JobError(
                    Reason.PUBLISH_FAILED, f"{problem}; mend that, and publish again", PUBLISH_FIELD
                ) from None

        try:
            return Repository(self._name, "model", PUBLISH_FIELD).with_retries(refusing)
        except JobError as error:
            if error.reason != Reason.STORAGE_UNAVAILABLE or error.field != PUBLISH_FIELD:
                raise
            problem = error.message.partition(";")[0]
            raise JobError(Reason.PUBLISH_FAILED, f"{problem}; publish again later", PUBLISH_FIELD) from None

    def _denied(self, cause: str) -> JobError:
        message = f"cannot push to {self._uri}: {cause}; get one that may write there, and {TOKEN_ADVICE}"
        return JobError(Reason.ACCESS_DENIED, message, PUBLISH_FIELD)

    def _conflict(self, held: Mapping[str, RepoFile]) -> JobError:
        return conflict(self._uri, f"other files, such as {max(held.values(), key=lambda file: file.size).path!r:.100}")


def _failed_transfer(error: Exception) -> Exception:
    """Returns the HTTP error behind a failed transfer, so that it is retried or named like any other."""
    if isinstance(error.__cause__, httpx2.HTTPError | JobError):
        return error.__cause__
    if isinstance(error, httpx2.HTTPError):
        return error
    # Its text can hold a signed URL.
    problem = f"the hub did not take the files ({type(error).__name__})"
    fix = (
        f"check any metadata that you edited in {CARD}, and allow the hosts of Xet storage or set HF_HUB_DISABLE_XET=1"
    )
    return JobError(Reason.PUBLISH_FAILED, f"{problem}; {fix}", PUBLISH_FIELD)


def _addition(file: ResultFile, streams: ExitStack) -> CommitOperationAdd:
    addition = CommitOperationAdd(file.name, io.BufferedReader(_ReportingStream(streams.enter_context(file.open()))))
    if addition.upload_info.sha256.hex() != file.digest.sha256:
        raise file.changed()
    return addition


def _holds(held: Mapping[str, RepoFile], result: Result) -> bool:
    def is_same(file: ResultFile) -> bool:
        other = held[file.name]
        if other.lfs or other.size != file.digest.size:
            return bool(other.lfs and other.lfs.sha256 == file.digest.sha256)
        return other.blob_id == git_hash(b"".join(file.chunks()), "sha256" if len(other.blob_id) == 64 else "sha1")

    return held.keys() == {file.name for file in result.files} and all(map(is_same, result.files))


def _may_create(account: dict[str, Any], owner: str) -> bool:
    """Judges by the hub's description of the token, because trying it would leave a repository behind.

    A wrong refusal would stop a valid job, so a description that leaves the answer open counts as a yes.
    """
    token, owner = account.get("auth", {}).get("accessToken", {}), owner.lower()
    if scopes := token.get("fineGrained", {}).get("scoped"):
        entities = (scope["entity"] for scope in scopes if _CREATING_PERMISSIONS.intersection(scope["permissions"]))
        return any(entity.get("name", owner).lower() == owner for entity in entities)
    # A member's role is not looked at, because a resource group may give more rights than the role does.
    owners = [own["name"].lower() for own in (account, *account.get("orgs", []))]
    return token.get("role") not in ("read", "fineGrained") and (owner in owners or "orgs" not in account)
