"""Requests to the API server, as plain JSON: the client's typed models are slow on thousands of nodes."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from finetune_api import API_VERSION, KIND, PLURAL

Object = dict[str, Any]

POLL_SECONDS = 1.0
"""Polling needs no resource versions, so an API server that restarts costs nothing but a pause."""

_SERVICE_ACCOUNT_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_CONNECT_SECONDS = 10
_READ_SECONDS = 60
_PAGE = 500
_JOB_PREFIXES = ("ftj", KIND.lower(), PLURAL, f"{KIND.lower()}.{API_VERSION.partition('/')[0]}")


class ClusterError(Exception):
    """`status` is the HTTP status, 0 for a server that does not answer, or None for a bad kubeconfig."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def passing(self) -> bool:
        return self.status is not None and (self.status in (0, 429) or self.status >= 500)


def has_ended(job: Object) -> bool:
    return job.get("status", {}).get("phase") in ("Succeeded", "Failed")


class Api:
    def __init__(self, kubeconfig: Path | None, context: str | None, namespace: str | None) -> None:
        self._client, default_namespace = _connect(kubeconfig, context)
        self.namespace = namespace or default_namespace

    def core_path(self, *segments: str) -> str:
        return "/".join(("/api/v1/namespaces", *(quote(s, safe="") for s in (self.namespace, *segments))))

    def job_path(self, name: str | None = None) -> str:
        """Takes `ftj/NAME` too, as kubectl prints it."""
        path = f"/apis/{API_VERSION}/namespaces/{quote(self.namespace, safe='')}/{PLURAL}"
        if name is None:
            return path
        prefix, slash, rest = name.partition("/")
        name = rest if slash and prefix in _JOB_PREFIXES else name
        if not name:
            raise ClusterError("the job's name is empty")
        return f"{path}/{quote(name, safe='')}"

    def get(self, path: str, **query: str) -> Object:
        return self.send("GET", path, None, **query)

    def items(self, path: str, **query: str) -> Iterator[Object]:
        while True:
            page = self.get(path, limit=str(_PAGE), **query)
            yield from page["items"] or ()
            query["continue"] = page["metadata"].get("continue")
            if not query["continue"]:
                return

    def send(self, method: str, path: str, body: Object | None, kind: str = "application/json", **query: str) -> Object:
        answer: Object = json.loads(b"".join(self._request(method, path, query, body, kind, _READ_SECONDS)))
        return answer

    def stream(self, path: str, **query: str) -> Iterator[bytes]:
        return self._request("GET", path, query, None, "application/json", None)

    def _request(
        self, method: str, path: str, query: Mapping[str, str], body: Object | None, kind: str, patience: int | None
    ) -> Iterator[bytes]:
        from kubernetes.client.exceptions import ApiException
        from urllib3.exceptions import HTTPError

        request = self._client.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Content-Type": kind},
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            response = self._client.call_api(*request, _request_timeout=(_CONNECT_SECONDS, patience)).response
            if response.status >= 400:
                raise ClusterError(_refusal(response.data, response.status, path), response.status)
            yield from response.stream()
        except (HTTPError, ApiException) as error:
            cause = getattr(error, "reason", None) or error
            raise ClusterError(f"cannot reach {self._client.configuration.host}: {cause}", 0) from error


def _refusal(body: bytes, status: int, path: str) -> str:
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        if status == 404 and PLURAL in path:
            return f"this cluster has no {KIND} type; install the finetune-operator chart"
        return f"the API server answered {status}: {body.decode(errors='replace')[:200]}"


def _connect(kubeconfig: Path | None, context: str | None) -> tuple[Any, str]:
    import yaml
    from kubernetes import client, config

    files = str(kubeconfig or os.environ.get("KUBECONFIG") or Path("~/.kube/config").expanduser())
    configuration = client.Configuration()
    configuration.retries = 0
    found = any(Path(file).is_file() for file in files.split(os.pathsep))
    try:
        if not found and not kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)
            return client.ApiClient(configuration), _SERVICE_ACCOUNT_NAMESPACE.read_text().strip()
        if not found:
            raise ClusterError(f"no cluster is configured: {files} does not exist")
        loader = config.kube_config.KubeConfigLoader(config.kube_config.KubeConfigMerger(files).config, context)
        loader.load_and_set(configuration)
    except (config.ConfigException, yaml.YAMLError, OSError, AttributeError, TypeError) as error:
        raise ClusterError(f"cannot use the kubeconfig {files}: {error}") from error
    return client.ApiClient(configuration), loader.current_context["context"].get("namespace") or "default"
