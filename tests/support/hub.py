"""A stand-in for the Hugging Face Hub on loopback: repositories, commits, uploads, gates and bad days."""

import base64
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
_WRITE = re.compile(r"/api/models/(?P<repo>.+?)/(?P<action>auth-check/write|preupload/main|commit/main)")
_UPLOAD = "/large-files/"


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
    private: set = field(default_factory=set)
    commits: list = field(default_factory=list)
    """The header of each commit that a client has made."""
    large_files: dict = field(default_factory=dict)
    lost_answers: list = field(default_factory=list)
    """Parts of the paths of the next writes that are carried out, but answered with an error."""
    xet_storage: str = ""
    """Where the Xet client is told to upload."""

    def push(self, repo, files, branch="main"):
        """Make a new commit. A dataset's name starts with datasets/."""
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.revisions.setdefault(repo, {}).update(dict.fromkeys((branch, commit), (commit, files)))
        return commit

    def files(self, repo):
        return self.revisions[repo]["main"][1]

    def write(self, path, headers, body):
        """Answers a request of publishing. Only TOKEN may write, and only under owner/."""
        token = headers.get("Authorization", "").removeprefix("Bearer ")
        if path.startswith(_UPLOAD):
            self.large_files[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if token not in (TOKEN, TOKEN_WITHOUT_ACCESS):
            return 401, {"error": "Invalid credentials"}
        if path == "/api/whoami-v2":
            role = "write" if token == TOKEN else "read"
            return 200, {"name": "owner", "orgs": [], "auth": {"accessToken": {"role": role}}}
        if token != TOKEN:
            return 403, {"error": "Forbidden"}
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization']}/{asked['name']}"
            if repo not in self.revisions:
                self.push(repo, {".gitattributes": b"*.safetensors filter=lfs"})
                self.private.update([repo] if asked.get("visibility") == "private" else [])
            return 200, {"url": f"http://{headers['Host']}/{repo}"}
        if path.endswith("/info/lfs/objects/batch"):
            upload = {"actions": {"upload": {"href": f"http://{headers['Host']}{_UPLOAD}"}}}
            objects = json.loads(body)["objects"]
            return 200, {"objects": [own | ({} if own["oid"] in self.large_files else upload) for own in objects]}
        asked = _WRITE.fullmatch(path)
        if asked and asked["action"] == "preupload/main":
            ignored = self.files(asked["repo"]).get(".gitignore", b"").decode().split()
            modes = {own["path"]: "lfs" if _is_large(own["path"]) else "regular" for own in json.loads(body)["files"]}
            files = [{"path": name, "uploadMode": modes[name], "shouldIgnore": name in ignored} for name in modes]
            return 200, {"files": files}
        if asked and asked["action"] == "commit/main":
            return self._commit(asked["repo"], [json.loads(line) for line in body.splitlines()], headers["Host"])
        return 200, {}

    def _commit(self, repo, lines, host):
        parent, files = self.revisions[repo]["main"]
        header, files = lines[0]["value"], dict(files)
        if header.get("parentCommit", parent) != parent:
            return 412, {"error": "A commit has happened since"}
        for kind, own in ((line["key"], line["value"]) for line in lines[1:]):
            if kind == "deletedFile":
                del files[own["path"]]
            else:
                files[own["path"]] = self.large_files[own["oid"]] if "oid" in own else base64.b64decode(own["content"])
        self.commits.append(header)
        commit = self.push(repo, files)
        return 200, {"commitOid": commit, "commitUrl": f"http://{host}/{repo}/commit/{commit}"}

    def answer(self, method, path, headers, query, body=b""):
        self.requests.append(path)
        token = headers.get("Authorization", "").removeprefix("Bearer ")
        if self.failures:
            return self.failures.pop(0), self.failure_headers, b""
        if "/xet-write-token/" in path:
            return 200, {}, json.dumps({"casUrl": self.xet_storage, "exp": 2**32, "accessToken": "xet"}).encode()
        if method in ("POST", "PUT") or path == "/api/whoami-v2" or _WRITE.fullmatch(path):
            status, document = self.write(path, headers, body)
            if self.lost_answers and self.lost_answers[0] in path:
                status, document = 502, {"error": f"lost the answer to {self.lost_answers.pop(0)}"}
            return status, {"Content-Type": "application/json"}, json.dumps(document).encode()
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


def _is_large(name):
    return name.endswith(".safetensors")


def _entry(name, content):
    git_id = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
    described = {"type": "file", "path": name, "size": len(content), "oid": git_id}
    if _is_large(name):
        described["lfs"] = {"size": len(content), "oid": hashlib.sha256(content).hexdigest(), "pointerSize": 130}
    return described


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """All hub traffic of this process goes to the mock, with an empty cache and no token."""
    mock = MockHub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = mock.answer(
                self.command, unquote(url.path), self.headers, parse_qs(url.query), sent
            )
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_POST = do_PUT = do_GET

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
