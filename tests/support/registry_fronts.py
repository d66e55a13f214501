"""Servers in front of a registry: a proxy that drops connections, a redirector, and a service of tokens."""

import base64
import json
import select
import socket
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import parse_qs, urlsplit

from support.registry import PASSWORD, USER


@contextmanager
def _serving(server):
    server.daemon_threads = True
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    with server:
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
            thread.join()


@dataclass
class Proxy:
    host: str = ""
    drops: list = field(default_factory=list)
    """After how many bytes each of the next connections that carry so many is dropped."""
    carried: int = 0


@contextmanager
def dropping_proxy(registry):
    proxy, (address, port) = Proxy(), registry.host.split(":")

    class Handler(BaseRequestHandler):
        def handle(self):
            with socket.create_connection((address, int(port))) as upstream, suppress(ConnectionError):
                others, carried = {self.request: upstream, upstream: self.request}, 0
                while chunk := (source := select.select(list(others), [], [])[0][0]).recv(2**16):
                    carried += len(chunk)
                    proxy.carried += len(chunk)
                    if proxy.drops and carried > proxy.drops[0]:
                        proxy.drops.pop(0)
                        return
                    others[source].sendall(chunk)

    with _serving(ThreadingTCPServer(("127.0.0.1", 0), Handler)) as proxy.host:
        yield proxy


@contextmanager
def fixed_answer(status, headers):
    """Gives the server's host, and the Authorization header of each request. Those without one are asked to log in."""
    logins = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            logins.append(self.headers.get("Authorization"))
            self.send_response(status if logins[-1] else 401)
            for name, value in (headers | {"WWW-Authenticate": 'Basic realm="tests"'}).items():
                self.send_header(name, value)
            self.end_headers()

        do_POST = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    with _serving(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as host:
        yield host, logins


@dataclass
class TokenService:
    settings: dict = field(default_factory=dict)
    """The `auth` section of a registry that trusts it."""
    failures: list = field(default_factory=list)
    """Statuses with which to answer the next requests."""


@contextmanager
def token_service(folder):
    """Anyone may pull, and the test user may push. A token covers only the scope that was asked for.

    The user's password also serves as an identity token.
    """
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=tokens -keyout tokens.key -out tokens.pem"
    subprocess.run(["openssl", *request.split()], cwd=folder, check=True, capture_output=True)
    chain = [base64.b64encode(ssl.PEM_cert_to_DER_cert((folder / "tokens.pem").read_text())).decode()]
    login, service = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode(), TokenService()

    def signed(access):
        claims = {"iss": "tests", "aud": "tests", "exp": int(time.time()) + 600, "access": access}
        text = b".".join(_encoded(json.dumps(part).encode()) for part in ({"alg": "RS256", "x5c": chain}, claims))
        command = ["openssl", "dgst", "-sha256", "-sign", folder / "tokens.key"]
        return (text + b"." + _encoded(subprocess.check_output(command, input=text))).decode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(self.headers.get("Authorization"), parse_qs(urlsplit(self.path).query), "token")

        def do_POST(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            is_valid = (form["grant_type"], form["refresh_token"]) == (["refresh_token"], [PASSWORD])
            self.answer(f"Basic {login}" if is_valid else "wrong", form, "access_token")

        def answer(self, given, asked, key):
            access = []
            for scope in asked.get("scope", []):
                kind, name, actions = scope.split(":")
                access.append({"type": kind, "name": name, "actions": actions.split(",") if given else ["pull"]})
            status = 200 if given in (None, f"Basic {login}") else 401
            self.send_response(service.failures.pop(0) if service.failures else status)
            self.end_headers()
            self.wfile.write(json.dumps({key: signed(access)} if status == 200 else {}).encode())

        def log_message(self, *_):
            pass

    with _serving(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as host:
        names = {"service": "tests", "issuer": "tests", "rootcertbundle": str(folder / "tokens.pem")}
        service.settings = {"token": {"realm": f"http://{host}/token", **names}}
        yield service


def _encoded(content):
    return base64.urlsafe_b64encode(content).rstrip(b"=")
