"""A stand-in for the Hugging Face Hub on loopback: repositories, commits, gates and bad days."""

import hashlib
import json
import re
import socket
import threading
from dataclasses import dataclass, field
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import constants

from finetune_trainer.data.sources import hub as client

TOKEN = "hf_granted_token"
TOKEN_WITHOUT_ACCESS = "hf_other_token"

_INFO = re.compile(r"/api/(?:models/|(?=datasets/))(?P<repo>.+?)(?:/revision/(?P<revision>.+))?")
_TREE = re.compile(r"/api/(?:models/|(?=datasets/))(?P<repo>.+?)/tree/(?P<revision>[^/]+)")
_FILE = re.compile(r"/(?P<repo>.+?)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")


@dataclass
class MockHub:
    revisions: dict = field(default_factory=dict)
    """For each repository, the commit and the files of each revision."""
    gated: set = field(default_factory=set)
    failures: list = field(default_factory=list)
    """Statuses with which to answer the next requests."""
    failure_headers: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)
    downloads: list = field(default_factory=list)
    """Names of the files that were sent whole."""
    page_size: int = 1000
    """The entries in a page of the tree. A repository's description names no more files than this either."""
    has_tree: bool = True

    def push(self, repo, files, branch="main"):
        """Make a new commit. A dataset's name starts with datasets/."""
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.revisions.setdefault(repo, {}).update(dict.fromkeys((branch, commit), (commit, files)))
        return commit

    def answer(self, method, path, headers, query):
        self.requests.append(path)
        token = headers.get("Authorization", "").removeprefix("Bearer ")
        if self.failures:
            return self.failures.pop(0), self.failure_headers, b""
        if token not in ("", TOKEN, TOKEN_WITHOUT_ACCESS):
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""
        asked = (self.has_tree and _TREE.fullmatch(path)) or _INFO.fullmatch(path) or _FILE.fullmatch(path)
        if not asked or asked["repo"] not in self.revisions:
            return 404 if token or "/tree/" in path else 401, {"X-Error-Code": "RepoNotFound"}, b""
        if not (found := self.revisions[asked["repo"]].get(asked["revision"] or "main")):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = found
        if asked.re is _INFO:
            siblings = [{"rfilename": name} for name in files][: self.page_size]
            return 200, {}, json.dumps({"id": asked["repo"], "sha": commit, "siblings": siblings}).encode()
        if asked.re is _TREE:
            start, tree = int(query.get("cursor", [0])[0]), _tree(files)
            end = start + self.page_size
            link = {"Link": f'<http://{headers["Host"]}{path}?cursor={end}>; rel="next"'} if end < len(tree) else {}
            return 200, link, json.dumps(tree[start:end]).encode()
        if asked["repo"] in self.gated and token != TOKEN:
            return 403 if token else 401, {"X-Error-Code": "GatedRepo"}, b""
        if (content := files.get(asked["name"])) is None:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        described = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("Range", "")):
            return 206, described, content[int(span[1]) : int(span[2]) + 1]
        if method == "GET":
            self.downloads.append(asked["name"])
        return 200, described, content


def _tree(files):
    folders = sorted({name.rpartition("/")[0] for name in files} - {""})
    entries = [{"type": "directory", "path": name, "oid": "0" * 40} for name in folders]
    return entries + [_entry(*file) for file in files.items()]


def _entry(name, content):
    described = {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
    if name.endswith(".safetensors"):
        described["lfs"] = {"size": len(content), "oid": hashlib.sha256(content).hexdigest(), "pointerSize": 130}
    return described


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """All hub traffic of this process goes to the mock, with an empty cache and no token."""
    mock = MockHub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            status, headers, body = mock.answer(self.command, unquote(url.path), self.headers, parse_qs(url.query))
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(socket, "getaddrinfo", partial(_only_loopback, socket.getaddrinfo))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(client, "RETRY_SECONDS", (0, 0, 0))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield mock
        server.shutdown()
        thread.join()


def _only_loopback(look_up, host, *arguments, **options):
    assert host == "127.0.0.1", f"a request escaped the mock, to {host}"
    return look_up(host, *arguments, **options)


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}
