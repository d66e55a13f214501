"""Finds the login for a registry in Docker's config.json.

oras has a reader too, but it ignores DOCKER_CONFIG, and misses the forms that Kubernetes also accepts in a Secret: a
key with a scheme, and an entry with `username` and `password`.
"""

import base64
import json
import os
import subprocess
from pathlib import Path

from finetune_api.errors import JobError
from finetune_api.reasons import Reason

DOCKER_HUB = "registry-1.docker.io"
_DOCKER_HUB_KEY = "https://index.docker.io/v1/"
_HELPER_SECONDS = 60
_FIELD = "spec.registrySecret"


def api_host(registry: str) -> str:
    return DOCKER_HUB if registry in ("docker.io", "index.docker.io") else registry


def find_login(registry: str, repository: str) -> tuple[str, str] | None:
    """Returns the user and the password, or None if there are none for this repository."""
    file = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
    host = api_host(registry)
    try:
        config = json.loads(file.read_bytes())
        server = _DOCKER_HUB_KEY if host == DOCKER_HUB else host
        helper = config.get("credHelpers", {}).get(server) or config.get("credsStore")
        return (helper and _ask_helper(helper, server)) or _stored_login(config.get("auths", {}), host, repository)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        # The error's own text may quote the file, so it is neither shown nor kept as the cause.
        message = f"cannot read a login from {file} ({type(error).__name__}); write it again with `docker login`"
        raise JobError(Reason.ACCESS_DENIED, message, _FIELD) from None


def _stored_login(entries: dict[str, dict[str, str]], host: str, repository: str) -> tuple[str, str] | None:
    """A key may name a part of the registry, as in registry.example/team. The longest one that matches is used."""
    matches = {}
    for key, entry in entries.items():
        own_host, _, path = key.rpartition("://")[2].rstrip("/").partition("/")
        path = "" if path in ("v1", "v2") else path
        if api_host(own_host) == host and (not path or f"{repository}/".startswith(f"{path}/")):
            matches[len(path)] = entry
    entry = matches[max(matches)] if matches else {}
    if entry.get("auth"):
        user, password = base64.b64decode(entry["auth"]).decode().split(":", 1)
        return user, password
    return (entry["username"], entry["password"]) if entry.get("username") else None


def _ask_helper(helper: str, server: str) -> tuple[str, str] | None:
    program = f"docker-credential-{helper}"
    try:
        done = subprocess.run([program, "get"], input=server.encode(), capture_output=True, timeout=_HELPER_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = f"Docker's config.json names {program!r}, which did not run ({type(error).__name__})"
        raise JobError(Reason.ACCESS_DENIED, f"{problem}; install it, or put the login in that file", _FIELD) from None
    if done.returncode:  # This is how a helper says that it has no login for the server.
        return None
    login = json.loads(done.stdout)
    return login["Username"], login["Secret"]
