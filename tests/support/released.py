"""The source of the last release, from this repository's history."""

import io
import subprocess
import tarfile

from support.cluster import REPO, unavailable

RELEASED_COMMIT = "3c218cf"


def extract_release(folder):
    found = subprocess.run(["git", "archive", RELEASED_COMMIT], cwd=REPO, capture_output=True)
    if found.returncode:
        unavailable(f"run `git fetch --unshallow` to get commit {RELEASED_COMMIT}: {found.stderr.decode()}")
    with tarfile.open(fileobj=io.BytesIO(found.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder
