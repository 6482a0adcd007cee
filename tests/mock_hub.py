"""A mock Hub on loopback, with the replies that the source of the real client expects, its errors included."""

import base64
import hashlib
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import transformers
import yaml
from huggingface_hub import constants, hf_api
from huggingface_hub.utils import _http

from hf_gpt1_lstm.utils import hub_requests

TOKEN, READ_TOKEN, USER = "hf_mock_writes", "hf_mock_reads", "ada"
ID, REVISION = r"(?P<id>[^/]+/[^/]+)", r"(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)"
SPACE_CARD = "---\ntitle: New\nsdk: gradio\nsdk_version: 5.0.0\napp_file: app.py\n---\nA new Space.\n"


@dataclass
class Repository:
    private: bool = True
    files: dict = field(default_factory=dict)  # of the branch main
    commits: int = 0
    gated: bool = False  # only `TOKEN` has access to the files
    revisions: dict = field(default_factory=dict)  # the files of each other branch, tag or commit

    @property
    def sha(self):
        return self.resolve("main")[0]

    def resolve(self, revision):
        """The commit hash and its files, which stay available under that hash."""
        files = self.files if revision == "main" else self.revisions[revision]
        sha = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        return sha, self.revisions.setdefault(sha, dict(files))


def build_rate_limit(seconds):
    """A fault: the reply to a client that has used its quota."""
    return 429, {"RateLimit": f'"api";r=0;t={seconds}', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'}


class Hub(ThreadingHTTPServer):
    """`faults` maps part of a path to how requests for it fail.

    A fault is a status, `(status, headers)`, "drop", "empty" or "stall". A list has one for each of the next requests.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.spaces = {}, {}  # `repos` has both models and datasets
        self.blobs, self.faults, self.received, self.stopped = {}, {}, [], threading.Event()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def handle_request(self):
        path = unquote(urlsplit(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received.append((path, self.body))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if fault := next((fault for part, fault in self.server.faults.items() if part in path and fault), None):
            return self.send_fault(fault.pop(0) if isinstance(fault, list) else fault)
        if path.startswith("/blobs/"):
            self.server.blobs[hashlib.sha256(self.body).hexdigest()] = self.body
            return self.send({})
        if self.token not in ("", TOKEN, READ_TOKEN):
            return self.send_hub_error(401, "Invalid credentials in Authorization header")
        actions = {"/api/repos/create": self.create_repo, "/api/repos/delete": self.delete_repo}
        actions |= {"/api/validate-yaml": self.validate_card, "/api/whoami-v2": self.send_whoami}
        if path in actions:
            return actions[path](json.loads(self.body or "{}"))
        self.repos = self.server.spaces if re.match("(/api)?/spaces/", path) else self.server.repos
        path = re.sub("^(/api)?/(models|datasets|spaces)/", r"\1/", path)
        for pattern, action, access in [
            (f"/api/{ID}/auth-check/write", lambda repo: self.send({}), "write"),
            (f"/api/{ID}/xet-write-token/.+", self.send_xet_token, "write"),
            (f"/api/{ID}/preupload/.+", self.preupload, "write"),
            (f"/api/{ID}/commit/.+", self.commit, "write"),
            (f"/{ID}.git/info/lfs/objects/batch", self.send_lfs_batch, "write"),
            (f"/api/{ID}/tree/{REVISION}(?:/(?P<directory>.+))?", self.send_tree, "info"),
            (f"/api/{ID}/paths-info/{REVISION}", self.send_paths_info, "info"),
            (f"/api/{ID}(?:/revision/{REVISION})?", self.info, "info"),
            (f"/{ID}/resolve/{REVISION}/(?P<name>.+)", self.send_file, "read"),
        ]:
            if match := re.fullmatch(pattern, path):
                return self.run_action(action, access, **match.groupdict())
        return self.send({}, 404)

    def run_action(self, action, access, id, revision=None, **arguments):
        self.id, repo = id, self.repos.get(id)
        if not self.token and (repo is None or repo.private):  # an anonymous client cannot tell which
            return self.send_hub_error(401, "Invalid username or password.", "RepoNotFound")
        if repo is None:
            return self.send_hub_error(404, "Repository not found", "RepoNotFound")
        if access == "read" and repo.gated and self.token != TOKEN:
            reason = "You are not in the authorized list." if self.token else "Please log in."
            return self.send_hub_error(
                403 if self.token else 401, f"Access to {id} is restricted. {reason}", "GatedRepo"
            )
        if access == "write" and self.token != TOKEN:
            return self.send_hub_error(403 if self.token else 401, "This token may only read")
        if revision not in (None, "main", repo.sha, *repo.revisions):
            return self.send_hub_error(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        self.sha, self.files = repo.resolve(revision or "main")
        return action(repo, **arguments)

    def send_fault(self, fault):
        if fault == "stall":
            self.server.stopped.wait()
        elif fault == "empty":
            self.send(b"")
        elif fault != "drop":
            self.send(b"", *fault if isinstance(fault, tuple) else [fault])

    def send_hub_error(self, status, message, code=None):
        """The reply to a HEAD request has no body, so the message is also a header."""
        self.send({"error": message}, status, {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {}))

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = handle_request

    def send(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def create_repo(self, request):
        owner = request["organization"] or USER
        if self.token != TOKEN or owner != USER:
            return self.send({"error": "You may not create that"}, 403 if self.token in (TOKEN, READ_TOKEN) else 401)
        name = f"{owner}/{request['name']}"
        is_space = request.get("type") == "space"
        repos = self.server.spaces if is_space else self.server.repos
        status, files = 409 if name in repos else 200, {"README.md": SPACE_CARD.encode()} if is_space else {}
        repos.setdefault(name, Repository(request.get("visibility") == "private", files))
        return self.send({"url": f"{self.server.url}/{'spaces/' * is_space}{name}"}, status)

    def delete_repo(self, request):
        repos = self.server.spaces if request.get("type") == "space" else self.server.repos
        del repos[f"{request['organization']}/{request['name']}"]
        self.send({})

    def send_whoami(self, request):
        if role := {TOKEN: "write", READ_TOKEN: "read"}.get(self.token):
            return self.send({"name": USER, "orgs": [], "auth": {"accessToken": {"role": role}}})
        return self.send({"error": "Invalid credentials"}, 401)

    def validate_card(self, request):
        base_models = read_metadata(request["content"]).get("base_model", "none")
        for name in base_models if isinstance(base_models, list) else [base_models]:
            if not re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", name or ""):
                return self.send({"errors": [{"message": "base_model is not a model id"}]}, 400)
        return self.send({})

    def info(self, repo):
        metadata = read_metadata(self.files.get("README.md", b"").decode())
        info = {"id": self.id, "sha": self.sha, "private": repo.private, "gated": repo.gated and "manual"}
        info |= {name: metadata[name] for name in ("pipeline_tag", "library_name") if name in metadata}
        tags = [*metadata.get("tags", ()), *([f"license:{metadata['license']}"] if "license" in metadata else ())]
        self.send(info | {"tags": tags, "siblings": [{"rfilename": name} for name in self.files]})

    def send_tree(self, repo, directory):
        prefix = f"{directory}/" if directory else ""
        if not (entries := self.list_entries(lambda path: path.startswith(prefix))) and directory:
            return self.send_hub_error(404, "Entry not found", "EntryNotFound")
        is_recursive = "recursive=true" in self.path.lower()
        return self.send([entry for entry in entries if is_recursive or "/" not in entry["path"].removeprefix(prefix)])

    def send_paths_info(self, repo):
        self.send(self.list_entries(parse_qs(self.body.decode())["paths"].__contains__))

    def list_entries(self, is_selected):
        entries = {
            str(path): {"type": "directory", "oid": "0"}
            for name in self.files
            for path in PurePosixPath(name).parents[:-1]
        }
        for name, content in self.files.items():
            entries[name] = {"type": "file", "size": len(content), "oid": compute_oid(name, content)}
        return [entry | {"path": path} for path, entry in entries.items() if is_selected(path)]

    def send_file(self, repo, name):
        if name not in self.files:
            return self.send({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.sha})
        return self.send(
            self.files[name], 200, {"ETag": compute_oid(name, self.files[name]), "X-Repo-Commit": self.sha}
        )

    def send_xet_token(self, repo):
        """The storage service that the token is for is not mocked."""
        token = {"casUrl": f"{self.server.url}/xet", "accessToken": "xet_mock", "exp": int(time.time()) + 3600}
        names = "X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration"
        self.send(token, 200, dict(zip(names, token.values(), strict=True)))

    def preupload(self, repo):
        ignored = repo.files.get(".gitignore", b"").decode().split()
        files = [
            {
                "path": name,
                "uploadMode": "lfs" if is_lfs_file(name) else "regular",
                "shouldIgnore": name in ignored,
                "oid": compute_oid(name, repo.files[name]) if name in repo.files else None,
            }
            for name in (file["path"] for file in json.loads(self.body)["files"])
        ]
        self.send({"files": files})

    def send_lfs_batch(self, repo):
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in self.server.blobs:
                item["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{item['oid']}"}}
        self.send({"objects": objects})

    def commit(self, repo):
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "header" and value.get("parentCommit", repo.sha) != repo.sha:
                return self.send_hub_error(412, "A commit has happened since. Please refresh and try again.")
            if line["key"] == "file":
                repo.files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                repo.files[value["path"]] = self.server.blobs[value["oid"]]
            elif line["key"] == "deletedFile":
                del repo.files[value["path"]]
        repo.commits += 1
        return self.send({"commitUrl": f"{self.server.url}/{self.id}/commit/{repo.sha}", "commitOid": repo.sha})


def read_metadata(card):
    return (yaml.safe_load(card.split("---\n")[1]) or {}) if card.startswith("---\n") else {}


def is_lfs_file(name):
    return name.endswith((".safetensors", ".bin", ".png"))


def compute_oid(name, data):
    """As the Hub gives it: the SHA-256 of a large file, and git's hash of any other."""
    return (hashlib.sha256(data) if is_lfs_file(name) else hashlib.sha1(b"blob %d\0" % len(data) + data)).hexdigest()


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """A running mock, which this process and its children use as the Hub."""
    server, home = Hub(), tmp_path_factory.mktemp("hf-home")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    environment = {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HOME": home, "HF_HUB_CACHE": home / "hub"}
    timeouts = {"HF_HUB_ETAG_TIMEOUT": 10, "HF_HUB_DOWNLOAD_TIMEOUT": 10}  # an inherited one can overflow a socket's
    environment |= timeouts
    for name, value in (environment | {"HF_HUB_DISABLE_XET": 1, "HF_HUB_OFFLINE": 0, "NO_PROXY": "127.0.0.1"}).items():
        monkeypatch.setenv(name, str(value))
    # The libraries read the environment when they are imported.
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_TOKEN_PATH": str(home / "token"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_OFFLINE": False,
        **timeouts,
    }.items():
        monkeypatch.setattr(constants, name, value)
    for api in (hf_api.api, transformers.utils.hub.hf_api()):
        monkeypatch.setattr(api, "endpoint", server.url)
    server.waits = []  # the client's pauses between retries, which tests skip
    for module in (_http, hub_requests):
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": server.waits.append}))
    yield server
    server.stopped.set()
    server.shutdown()
    server.server_close()
