"""Sends requests to a registry: over HTTPS unless it is on loopback, with a timeout, and logged in."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import oras.auth
import oras.auth.utils
import oras.provider
import requests
from requests.adapters import HTTPAdapter

from finetune_api.errors import JobError
from finetune_api.images import ImageAddress, is_loopback
from finetune_api.reasons import Reason
from finetune_trainer.base.liveness import report_alive
from finetune_trainer.base.registry.credentials import IDENTITY_TOKEN, api_host, find_login
from finetune_trainer.base.storage.failures import is_transient

_SILENT_SECONDS = (60, 300)
"""How long sending may stall, and how long an answer may take. A registry stores a blob before it answers."""


class _Transport(HTTPAdapter):
    """Every request passes through here, including redirects and those that oras makes for a token."""

    def __init__(self, image: ImageAddress) -> None:
        super().__init__()
        self._image = image

    def send(self, request: requests.PreparedRequest, *_: Any, **options: Any) -> requests.Response:
        url = urlsplit(request.url or "")
        if url.scheme != "https" and not (self._image.is_on_loopback and is_loopback(url.hostname or "")):
            problem = f"{self._image.registry} points to {url.hostname!r:.100} over plain HTTP"
            raise JobError(Reason.ACCESS_DENIED, f"{problem}; set the registry's external address to an https:// one")
        report_alive()
        options["timeout"] = _SILENT_SECONDS
        return super().send(request, **options)


class RegistrySession(oras.provider.Registry):  # type: ignore[misc]
    """The client of oras, with another `do_request`.

    The original has no timeout, retries a refused login for two minutes, keeps an expired token, and must be told in
    advance whether the registry wants a password or a token.
    """

    def __init__(self, image: ImageAddress) -> None:
        self._trusted = True if image.is_on_loopback else _trusted_certificates()
        super().__init__(api_host(image.registry), insecure=image.is_on_loopback, tls_verify=self._trusted)
        self._image = image
        self._authorization: dict[str, str] = {}
        self.has_login = False
        self.session.trust_env = not image.is_on_loopback  # A proxy would see the password of a plain request.
        self.session.auth = lambda request: request  # Without any, requests would prefer a login from ~/.netrc.
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, _Transport(image))

    def do_request(
        self, url: str, method: str = "GET", headers: dict[str, str] | None = None, **options: Any
    ) -> requests.Response:
        # A registry may hand an upload to another host, which must not get the login.
        is_own = _host_of(url) == _host_of(f"{self.prefix}://{self.hostname}")

        def send() -> requests.Response:
            own_headers = {"Accept-Encoding": "identity"} | (headers or {}) | (self._authorization if is_own else {})
            response: requests.Response = self.session.request(
                method, url, headers=own_headers, verify=self._trusted, **options
            )
            return response

        response = send()
        if (
            response.status_code == 401
            and _host_of(response.url) == _host_of(url)
            and is_own
            and self._log_in(response)
        ):
            response.close()
            return send()
        return response

    def _log_in(self, challenge: requests.Response) -> bool:
        """Returns whether there is now something to answer the challenge with."""
        login = find_login(self._image.registry, self._image.repository)
        self.has_login = login is not None
        asked = challenge.headers.get("WWW-Authenticate", "").lower()
        wants_token = asked.startswith("bearer") and 'realm="' in asked
        if not (wants_token or login):
            return False
        if login and login[0] == IDENTITY_TOKEN:
            return wants_token and self._redeem(login[1], challenge)
        backend = oras.auth.get_auth_backend(
            "token" if wants_token else "basic", self.session, self._image.is_on_loopback, self._trusted
        )
        if login:
            backend.set_basic_auth(*login)
        self.session.hooks["response"] = [_raise_if_transient]  # oras would take a token server's outage for a refusal.
        try:
            self._authorization, is_answered = backend.authenticate_request(challenge, {})
        finally:
            self.session.hooks["response"] = []
        return bool(is_answered)

    def _redeem(self, identity_token: str, challenge: requests.Response) -> bool:
        """Exchanges an identity token for an access token, which oras cannot do."""
        asked = oras.auth.utils.parse_auth_header(challenge.headers["WWW-Authenticate"])
        grant = {"grant_type": "refresh_token", "refresh_token": identity_token, "client_id": "finetune-operator"}
        form = grant | {"service": asked.service, "scope": asked.scope}
        # A redirect would send the form, with the token in it, to another host.
        answer = self.session.post(asked.realm, data=form, verify=self._trusted, allow_redirects=False)
        _raise_if_transient(answer)
        token = answer.json().get("access_token") if answer.status_code == 200 else None
        self._authorization = {"Authorization": f"Bearer {token}"} if token else {}
        return bool(token)


def _raise_if_transient(response: requests.Response, **_: object) -> None:
    if is_transient(response.status_code):
        response.raise_for_status()


def _host_of(url: str) -> str:
    return urlsplit(url).netloc.lower().removesuffix(":443")


def _trusted_certificates() -> str | bool:
    """requests ignores SSL_CERT_FILE, which the hub's client and most other programs read."""
    for variable in ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"):
        if file := os.environ.get(variable):
            if not Path(file).exists():
                raise JobError(Reason.ACCESS_DENIED, f"{variable} names {file}, which does not exist; correct it")
            return file
    return True
