"""Calls the API server through the official client, in plain JSON. Its typed models cost several times the CPU.

The client's informers would keep every pod and node whole, and its dynamic client would run API discovery and keep a
cache file for a few types that are known in advance, so neither is used.
"""

import json
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlencode

import aiohttp
from kubernetes.aio import config
from kubernetes.aio.client.api_client import ApiClient
from kubernetes.aio.client.configuration import Configuration
from prometheus_client import Counter

from finetune_api import API_VERSION, KIND, PLURAL, labels
from finetune_operator.inputs.records import Body

PAGE_SIZE = 250
_TIMEOUT = aiohttp.ClientTimeout(total=30, sock_connect=5)
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_WRITES = Counter("finetune_operator_writes", "Writes to the API server, apart from those to the Lease", ["method"])


@dataclass(frozen=True)
class ResourceType:
    api_version: str
    name: str
    plural: str
    namespaced: bool = True
    label_selector: str = ""
    field_selector: str = ""
    """The field selector. Lists and watches of this type see only the objects that match both selectors."""

    def path(self, namespace: str | None = None, name: str | None = None) -> str:
        root = "apis" if "/" in self.api_version else "api"
        scope = f"/namespaces/{namespace}" if namespace else ""
        collection = f"/{root}/{self.api_version}{scope}/{self.plural}"
        return f"{collection}/{name}" if name else collection


FINETUNE_JOBS = ResourceType(API_VERSION, KIND, PLURAL)
JOBS = ResourceType("batch/v1", "Job", "jobs", label_selector=labels.JOB_UID)
PODS = ResourceType("v1", "Pod", "pods")
SERVICES = ResourceType("v1", "Service", "services")
EVENTS = ResourceType("v1", "Event", "events", field_selector="type=Warning")
CLAIMS = ResourceType("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
VOLUMES = ResourceType("v1", "PersistentVolume", "persistentvolumes", namespaced=False)
NODES = ResourceType("v1", "Node", "nodes", namespaced=False)
QUOTAS = ResourceType("v1", "ResourceQuota", "resourcequotas")
LIMIT_RANGES = ResourceType("v1", "LimitRange", "limitranges")
LEASES = ResourceType("coordination.k8s.io/v1", "Lease", "leases")
_ADMISSION = "admissionregistration.k8s.io/v1"
ADMISSION_POLICIES = ResourceType(_ADMISSION, "ValidatingAdmissionPolicy", "validatingadmissionpolicies", False)
ADMISSION_BINDINGS = ResourceType(
    _ADMISSION, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings", False
)

# A cluster may lack these.
RESOURCE_SLICES = ResourceType("resource.k8s.io/v1", "ResourceSlice", "resourceslices", namespaced=False)
RESOURCE_CLAIMS = ResourceType("resource.k8s.io/v1", "ResourceClaim", "resourceclaims")
CLAIM_TEMPLATES = ResourceType("resource.k8s.io/v1", "ResourceClaimTemplate", "resourceclaimtemplates")
COMPUTE_DOMAINS = ResourceType("resource.nvidia.com/v1beta1", "ComputeDomain", "computedomains")
_KUEUE = "kueue.x-k8s.io/v1beta2"
LOCAL_QUEUES = ResourceType(_KUEUE, "LocalQueue", "localqueues")
CLUSTER_QUEUES = ResourceType(_KUEUE, "ClusterQueue", "clusterqueues", namespaced=False)
FLAVORS = ResourceType(_KUEUE, "ResourceFlavor", "resourceflavors", namespaced=False)
WORKLOADS = ResourceType(_KUEUE, "Workload", "workloads")


class ApiError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(f"{code}: {message}")
        self.code = code
        self.message = message


UNAVAILABLE = (ApiError, aiohttp.ClientError, TimeoutError)
"""Every exception that a call can raise."""


def is_outage(error: Exception) -> bool:
    return not isinstance(error, ApiError) or error.code >= 500


class Api:
    def __init__(self, configuration: Configuration) -> None:
        # Otherwise aiohttp looks for proxies and a .netrc in a thread, for every request. kopf's watches use neither.
        configuration.client_session_kwargs = {"trust_env": False}
        self.configuration = configuration
        self.client = ApiClient(configuration)

    @classmethod
    async def connect(cls) -> Self:
        """Connects to the cluster that KUBECONFIG names, or else to the pod's own. ~/.kube/config is never read."""
        configuration = Configuration()
        if kubeconfig := os.environ.get("KUBECONFIG"):
            await config.load_kube_config(kubeconfig, client_configuration=configuration, persist_config=False)
        else:
            config.load_incluster_config(configuration)
        return cls(configuration)

    async def authorization(self) -> str | None:
        """Returns the value of the Authorization header. The client reads the token again after it has been rotated."""
        settings = await self.configuration.auth_settings()
        return str(settings["BearerToken"]["value"]).strip() if settings else None

    async def call(self, method: str, path: str, body: object = None, **headers: str) -> Body:
        headers = {"Accept": "application/json", "User-Agent": "finetune-operator"} | headers
        if authorization := await self.authorization():
            headers["Authorization"] = authorization
        if method != "GET" and not path.startswith(f"/apis/{LEASES.api_version}"):
            _WRITES.labels(method).inc()
        url = self.configuration.host + path
        response = await self.client.call_api(method, url, headers, body, _request_timeout=_TIMEOUT)
        data = await response.read()
        if response.status >= 400:
            is_json = response.headers.get("Content-Type") == "application/json"
            raise ApiError(response.status, json.loads(data).get("message", "") if is_json else repr(data[:200]))
        answer: Body = json.loads(data)
        return answer

    async def create(self, kind: ResourceType, body: Body) -> Body:
        return await self.call("POST", kind.path(body["metadata"].get("namespace")), body)

    async def patch(self, path: str, operations: list[Body]) -> Body:
        return await self.call("PATCH", path, operations, **{"Content-Type": "application/json-patch+json"})

    async def merge(self, path: str, change: Body) -> Body:
        return await self.call("PATCH", path, change, **{"Content-Type": "application/merge-patch+json"})

    async def delete(
        self, kind: ResourceType, namespace: str, name: str, uid: str, grace: int | None = None
    ) -> Body | None:
        """Deletes the object with this UID, and never a later one of the same name. Returns None if it was gone."""
        options = {"preconditions": {"uid": uid}, "propagationPolicy": "Background", "gracePeriodSeconds": grace}
        try:
            return await self.call("DELETE", kind.path(namespace, name), options)
        except ApiError as error:
            if error.code in (404, 409):
                return None
            raise

    async def metadata_pages(self, kind: ResourceType, namespace: str | None) -> AsyncIterator[Body]:
        query = {
            "limit": str(2 * PAGE_SIZE),
            "labelSelector": kind.label_selector,
            "fieldSelector": kind.field_selector,
        }
        while True:
            page = await self.call("GET", f"{kind.path(namespace)}?{urlencode(query)}", Accept=_METADATA_ONLY)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token
