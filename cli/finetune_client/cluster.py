"""The calls to the API server, through the official client.

Answers are read as plain JSON, because the client's typed models are slow on thousands of nodes.
"""

import json
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from finetune_api import GROUP, KIND, PLURAL, VERSION, labels
from finetune_api.errors import ClusterError

Object = dict[str, Any]

POLL_SECONDS = 1.0
"""The time between polls. Commands poll instead of watching, so that an API server restart only delays them."""

_SERVICE_ACCOUNT_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_CONNECT_SECONDS = 10
_READ_SECONDS = 60
_PAGE_SIZE = 500
_APPLY = "application/apply-patch+yaml"
_AUTH = ["BearerToken"]
_JOB_PREFIXES = ("ftj", KIND.lower(), PLURAL, f"{KIND.lower()}.{GROUP}")


class ClusterClient:
    """A connection to one namespace.

    Failures raise ClusterError. A job may be named `ftj/NAME`, as kubectl prints it.
    """

    def __init__(self, kubeconfig: Path | None, context: str | None, namespace: str | None) -> None:
        from kubernetes import client

        self._api_client, default_namespace = _connect(kubeconfig, context)
        self.namespace = namespace or default_namespace
        self._custom = client.CustomObjectsApi(self._api_client)
        self._jobs = (GROUP, VERSION, self.namespace, PLURAL)

    @property
    def core(self) -> Any:
        """The client's CoreV1Api.

        It is imported lazily, because that takes half a second and would slow tab completion.
        """
        from kubernetes.client import CoreV1Api

        return CoreV1Api(self._api_client)

    def call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Object:
        """Calls a method of the official client, such as `core.read_node`."""
        timeout = (_CONNECT_SECONDS, _READ_SECONDS)
        with self.named_errors():
            response = method(*arguments, **options, _preload_content=False, _request_timeout=timeout)
            answer: Object = json.loads(response.data)
        return answer

    def items(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Iterator[Object]:
        """Calls a list method of the official client, page by page."""
        token = None
        while True:
            page = self.call(method, *arguments, **options, limit=_PAGE_SIZE, _continue=token)
            yield from page["items"] or ()
            token = page["metadata"].get("continue")
            if not token:
                return

    def optional_items(self, group: str, versions: tuple[str, ...], plural: str, *, here: bool = False) -> list[Object]:
        """Returns the objects of a kind that the cluster may lack, in the first version that it serves.

        With `here`, only the objects in this client's namespace are returned.
        """
        for version in versions:
            try:
                if here:
                    return list(
                        self.items(self._custom.list_namespaced_custom_object, group, version, self.namespace, plural)
                    )
                return list(self.items(self._custom.list_cluster_custom_object, group, version, plural))
            except ClusterError as error:
                if error.status != 404:
                    raise
        return []

    def request(self, method: str, path: str, body: Object | None = None, **query: str) -> Object:
        """Sends a raw request, for a kind that the official client has no method for. PATCH is a server-side apply."""
        headers = {"Accept": "application/json", "Content-Type": _APPLY if method == "PATCH" else "application/json"}
        request = self._api_client.param_serialize(
            method, path, query_params=list(query.items()), header_params=headers, body=body, auth_settings=_AUTH
        )
        with self.named_errors():
            response = self._api_client.call_api(*request, _request_timeout=(_CONNECT_SECONDS, _READ_SECONDS))
            content = response.read()
        if response.status >= 400:
            raise ClusterError(_refusal(content.decode(errors="replace"), response.status), response.status)
        answer: Object = json.loads(content)
        return answer

    def list_jobs(self, selector: str | None = None) -> Iterator[Object]:
        return self.items(self._custom.list_namespaced_custom_object, *self._jobs, label_selector=selector)

    def get_job(self, name: str) -> Object:
        return self.call(self._custom.get_namespaced_custom_object, *self._jobs, _bare_name(name))

    def find_job(self, name: str) -> Object | None:
        try:
            return self.get_job(name)
        except ClusterError as error:
            if error.status != 404:
                raise
            return None

    def create_job(self, job: Object, **options: Any) -> Object:
        return self.call(self._custom.create_namespaced_custom_object, *self._jobs, job, **options)

    def patch_job(self, name: str, patch: Object, content_type: str, **options: Any) -> Object:
        method = self._custom.patch_namespaced_custom_object
        return self.call(method, *self._jobs, _bare_name(name), patch, _content_type=content_type, **options)

    def apply_job(self, job: Object, **options: Any) -> Object:
        return self.patch_job(job["metadata"]["name"], job, _APPLY, force=True, **options)

    def delete_job(self, name: str, uid: str) -> None:
        body = {"preconditions": {"uid": uid}}
        self.call(self._custom.delete_namespaced_custom_object, *self._jobs, name, body=body)

    def list_events(self, uids: Collection[str]) -> list[Object]:
        """Returns the Events of the jobs with these UIDs."""
        about = f"involvedObject.uid={min(uids)}" if len(uids) == 1 else f"involvedObject.kind={KIND}"
        events = self.items(self.core.list_namespaced_event, self.namespace, field_selector=about)
        return [event for event in events if event["involvedObject"].get("uid") in uids]

    def pod_log(self, pod: str, *, follow: bool, tail: int | None) -> Iterator[bytes]:
        with self.named_errors():
            response = self.core.read_namespaced_pod_log(
                pod, self.namespace, container=labels.CONTAINER, follow=follow, tail_lines=tail, _preload_content=False
            )
            yield from response.stream()

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        from kubernetes.client.exceptions import ApiException
        from urllib3.exceptions import HTTPError

        try:
            yield
        except (HTTPError, ApiException) as error:
            if isinstance(error, ApiException) and error.status:
                raise ClusterError(_refusal(error.body or "", error.status), error.status) from error
            cause = getattr(error, "reason", None) or error
            raise ClusterError(f"cannot reach {self._api_client.configuration.host}: {cause}", 0) from error


def _bare_name(name: str) -> str:
    prefix, slash, rest = name.partition("/")
    if slash and prefix in _JOB_PREFIXES:
        name = rest
    if not name:
        raise ClusterError("the job's name is empty")
    return name


def _refusal(body: str, status: int) -> str:
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        if status == 404:  # The API server answers in plain text only for a path that it does not serve.
            return f"this cluster has no {KIND} type; install the finetune-operator chart"
        return f"the API server answered {status}: {body[:200]}"


def _connect(kubeconfig: Path | None, context: str | None) -> tuple[Any, str]:
    """Returns the client's connection and the default namespace, found as kubectl finds them."""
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
