"""Finds the login for a registry in Docker's config.json.

oras has a reader too, but it ignores DOCKER_CONFIG, and misses the forms that Kubernetes also accepts in a Secret: a
key with a scheme or a wildcard, and an entry with `username` and `password`.
"""

import base64
import json
import os
import re
import subprocess
from pathlib import Path

from finetune_api.errors import JobError
from finetune_api.reasons import Reason

DOCKER_HUB = "registry-1.docker.io"
IDENTITY_TOKEN = "<token>"
"""The user name by which Docker marks a password as an OAuth refresh token. `az acr login` stores one."""
LOGIN_ADVICE = "in a cluster, name a Secret with a login in spec.registrySecret, and elsewhere run `docker login`"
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
        helper = (config.get("credHelpers") or {}).get(server) or config.get("credsStore")
        return (helper and _ask_helper(helper, server)) or _stored_login(config.get("auths") or {}, host, repository)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        # The error's own text may quote the file, so it is neither shown nor kept as the cause.
        message = f"cannot read a login from {file} ({type(error).__name__}); write it again with `docker login`"
        raise JobError(Reason.ACCESS_DENIED, message, _FIELD) from None


def _stored_login(entries: dict[str, dict[str, str]], host: str, repository: str) -> tuple[str, str] | None:
    """A key may name a part of the registry, as in registry.example/team. The closest one with a login is used."""
    matches = []
    for key, entry in entries.items():
        pattern, _, path = key.rpartition("://")[2].partition("/")
        path = re.sub(r"^v[12](/|$)", "", path).strip("/")
        is_inside = not path or f"{repository}/".startswith(f"{path}/")
        if is_inside and _is_match(host, api_host(pattern)) and (login := _login_in(entry)):
            matches.append((len(path), "*" not in pattern, login))
    return max(matches, key=lambda match: match[:2])[2] if matches else None


def _is_match(host: str, pattern: str) -> bool:
    """As in Kubernetes, * stands for one part of the name, and never for a dot or a port."""
    expression = re.escape(pattern.removesuffix(":443")).replace(r"\*", "[^.:]*")
    return re.fullmatch(expression, host.removesuffix(":443"), re.IGNORECASE) is not None


def _login_in(entry: dict[str, str]) -> tuple[str, str] | None:
    if token := entry.get("identitytoken"):
        return IDENTITY_TOKEN, token
    if encoded := entry.get("auth"):
        # Kubernetes takes it without padding too, and `echo user:password | base64` encodes a line break.
        user, password = base64.b64decode(f"{encoded}==").decode().rstrip("\r\n").split(":", 1)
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
