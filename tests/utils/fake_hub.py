"""A fake Hub server on loopback for the real client, with fault injection and request logs."""

import base64
import fnmatch
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

from huggingface_hub import constants

TOKEN = "hf_fakeTokenThatMustNeverBePrinted"


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    commits: dict = field(default_factory=dict)
    head: str = ""

    def commit(self, files):
        self.head = hashlib.sha1(f"{id(self)} {len(self.commits)}".encode()).hexdigest()
        self.commits[self.head] = files
        return self.head

    @property
    def files(self):
        return self.commits[self.head]


class HttpError(Exception):
    def __init__(self, status, **headers):
        self.status = status
        self.headers = {k.replace("_", "-"): v for k, v in headers.items()}


def is_lfs(path):
    return path.endswith((".safetensors", ".bin"))


def hash_git_blob(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class FakeHub(ThreadingHTTPServer):
    """An in-memory Hub that serves from a background thread.

    `fault(method, path)` injects a fault by returning a status code, an `HttpError`, "drop" (close
    the connection), "truncate" (send half of the body) or "no-range" (ignore the Range header).

    `corrupted` maps a path to the bytes that are served in place of those that are listed.
    """

    daemon_threads = True
    # The default of 5 is below the download thread count, and a dropped SYN is resent after 1 s.
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.objects = {}
        self.digests = {}
        self.fault = lambda method, path: None
        self.sent = []
        self.uploaded = []
        self.requests = []
        self.page_size = 1000
        self.corrupted = {}
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, *_):
        """Ignore errors from clients that disconnect early."""

    def add(self, repo_id, files):
        return self.repos.setdefault(repo_id, Repo()).commit(files)

    def count_weight_bytes_sent(self):
        return sum(count for path, count in self.sent if is_lfs(path))

    def get_oid(self, path, data):
        key = id(data), is_lfs(path)
        if key not in self.digests:
            digest = hashlib.sha256(data).hexdigest() if is_lfs(path) else hash_git_blob(data)
            self.digests[key] = digest, data
        return self.digests[key][0]

    def get_environment(self, cache):
        return {
            "HF_ENDPOINT": self.url,
            "HF_HUB_CACHE": str(cache),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }


@contextmanager
def configure_client(environment):
    """The client reads its environment at import, so its constants are set too."""
    settings = {
        "ENDPOINT": environment["HF_ENDPOINT"],
        "HUGGINGFACE_CO_URL_TEMPLATE": constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(
            constants.ENDPOINT, environment["HF_ENDPOINT"]
        ),
        "HF_HUB_CACHE": environment["HF_HUB_CACHE"],
        "HF_HUB_OFFLINE": environment["HF_HUB_OFFLINE"] == "1",
        "HF_HUB_DISABLE_XET": True,
    }
    with mock.patch.dict("os.environ", environment), mock.patch.multiple(constants, **settings):
        yield


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle_request(self):
        self.hub = self.server
        path = unquote(urlsplit(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.hub.requests.append((self.command, path))
        self.fault = self.hub.fault(self.command, path)
        if self.fault == "drop":
            self.close_connection = True
            return
        try:
            if isinstance(self.fault, HttpError):
                raise self.fault
            if isinstance(self.fault, int):
                raise HttpError(self.fault)
            if self.headers.get("Authorization", f"Bearer {TOKEN}") != f"Bearer {TOKEN}":
                raise HttpError(401, X_Error_Message="Invalid credentials in Authorization header")
            for pattern, route in ROUTES:
                if match := re.fullmatch(pattern, path):
                    response = route(self, *match.groups())
                    return response is None or self.send_reply(200, json.dumps(response).encode())
            raise HttpError(404)
        except HttpError as error:
            self.send_reply(
                error.status,
                json.dumps(
                    {"url": f"{self.hub.url}/{getattr(self, 'created_repo_id', '')}"}
                ).encode(),
                error.headers,
            )

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def send_reply(self, status, data, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return 0
        if self.fault == "truncate":
            data = data[: len(data) // 2]
            self.close_connection = True
        self.wfile.write(data)
        return len(data)

    def get_revision(self, repo_id, revision="main"):
        repo = self.hub.repos.get(repo_id)
        if repo is None or (repo.private and "Authorization" not in self.headers):
            raise HttpError(404, X_Error_Code="RepoNotFound")
        commit = repo.head if revision in ("main", None) else revision
        if commit not in repo.commits:
            raise HttpError(404, X_Error_Code="RevisionNotFound")
        return commit, repo.commits[commit]

    def create_repo(self):
        request = json.loads(self.body)
        self.created_repo_id = f"{request['organization']}/{request['name']}"
        if self.created_repo_id in self.hub.repos:
            raise HttpError(409)
        self.hub.add(self.created_repo_id, {".gitattributes": b""})
        self.hub.repos[self.created_repo_id].private = (
            request.get("private") or request.get("visibility") == "private"
        )
        return {"url": f"{self.hub.url}/{self.created_repo_id}"}

    def get_repo_info(self, repo_id, revision):
        return {"id": repo_id, "sha": self.get_revision(repo_id, revision)[0]}

    def list_tree(self, repo_id, revision, directory):
        files = self.get_revision(repo_id, revision)[1]
        prefix = f"{directory}/" if directory else ""
        url = urlsplit(self.path)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        max_depth = None if query.get("recursive", "").lower() == "true" else 1
        paths = [path.removeprefix(prefix).split("/") for path in files if path.startswith(prefix)]
        names = sorted(
            {
                prefix + "/".join(segments[: depth + 1])
                for segments in paths
                for depth in range(max_depth or len(segments))
            }
        )
        if directory and not names:
            raise HttpError(404, X_Error_Code="EntryNotFound")
        start = int(query.get("cursor", 0))
        stop = start + self.hub.page_size
        next_url = f"{self.hub.url}{url.path}?{urlencode(query | {'cursor': stop})}"
        headers = {"Link": f'<{next_url}>; rel="next"'} if stop < len(names) else {}
        page = [self.describe_path(name, files) for name in names[start:stop]]
        self.send_reply(200, json.dumps(page).encode(), headers)

    def describe_path(self, name, files):
        if name not in files:
            return {"type": "directory", "path": name, "oid": "0" * 40, "size": 0}
        oid = self.hub.get_oid(name, files[name])
        size = len(files[name])
        item = {"type": "file", "path": name, "oid": oid, "size": size}
        if is_lfs(name):
            pointer = (
                f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {size}\n"
            ).encode()
            item["oid"] = hash_git_blob(pointer)
            item["lfs"] = {"oid": oid, "size": size, "pointerSize": len(pointer)}
        return item

    def get_paths_info(self, repo_id, revision):
        files = self.get_revision(repo_id, revision)[1]
        return [
            self.describe_path(p, files)
            for p in parse_qs(self.body.decode())["paths"]
            if p in files
        ]

    def download_file(self, repo_id, revision, path):
        commit, files = self.get_revision(repo_id, revision)
        if self.hub.repos[repo_id].gated:
            raise HttpError(403, X_Error_Code="GatedRepo")
        if path not in files:
            raise HttpError(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        data = memoryview(self.hub.corrupted.get(path, files[path]))
        status = 200
        headers = {"X-Repo-Commit": commit, "ETag": f'"{self.hub.get_oid(path, files[path])}"'}
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if byte_range and self.fault != "no-range":
            start = int(byte_range[1])
            last = min(int(byte_range[2] or len(data)), len(data) - 1)
            headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
            data = data[start : last + 1]
            status = 206
        # Record before replying: the client may finish before this thread runs again.
        count = 0 if self.command == "HEAD" else len(data) // (2 if self.fault == "truncate" else 1)
        self.hub.sent.append((path, count))
        self.send_reply(status, data, headers)

    def handle_preupload(self, repo_id, revision):
        files = self.get_revision(repo_id, revision)[1]
        request = json.loads(self.body)
        ignored = request.get("gitIgnore", files.get(".gitignore", b"").decode()).split()
        paths = [file["path"] for file in request["files"]]
        return {
            "files": [
                {
                    "path": path,
                    "uploadMode": "lfs" if is_lfs(path) else "regular",
                    "shouldIgnore": any(fnmatch.fnmatch(path, glob) for glob in ignored),
                    "oid": self.hub.get_oid(path, files[path]) if path in files else None,
                }
                for path in paths
            ]
        }

    def handle_lfs_batch(self, _repo_id):
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in self.hub.objects:
                item["actions"] = {"upload": {"href": f"{self.hub.url}/lfs/{item['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def upload_lfs_object(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise HttpError(400)
        self.hub.objects[oid] = self.body
        self.hub.uploaded.append(oid)
        return {}

    def create_commit(self, repo_id, revision):
        head, files = self.get_revision(repo_id, revision)
        files = dict(files)
        for line in map(json.loads, self.body.splitlines()):
            operation = line["key"]
            value = line["value"]
            if operation == "header" and value.get("parentCommit", head) != head:
                raise HttpError(412)
            if operation == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif operation == "lfsFile":
                files[value["path"]] = self.hub.objects[value["oid"]]
            elif operation == "deletedFile" and files.pop(value["path"], None) is None:
                raise HttpError(404, X_Error_Code="EntryNotFound")
        commit_id = self.hub.repos[repo_id].commit(files)
        return {"commitOid": commit_id, "commitUrl": f"{self.hub.url}/{repo_id}/commit/{commit_id}"}


REPO = r"([^/]+/[^/]+)"
ROUTES = [
    ("/api/repos/create", Handler.create_repo),
    ("/api/validate-yaml", lambda _: {}),
    (f"/api/models/{REPO}(?:/revision/([^/]+))?", Handler.get_repo_info),
    (f"/api/models/{REPO}/tree/([^/]+)(?:/(.+))?", Handler.list_tree),
    (f"/api/models/{REPO}/paths-info/([^/]+)", Handler.get_paths_info),
    (f"/api/models/{REPO}/preupload/([^/]+)", Handler.handle_preupload),
    (f"/api/models/{REPO}/commit/([^/]+)", Handler.create_commit),
    (rf"/{REPO}\.git/info/lfs/objects/batch", Handler.handle_lfs_batch),
    ("/lfs/([0-9a-f]+)", Handler.upload_lfs_object),
    (f"/{REPO}/resolve/([^/]+)/(.+)", Handler.download_file),
]
