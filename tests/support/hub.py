"""A small Hub on loopback, which the real client talks to. Tests take it as the `hub` fixture."""

import json
import os
import re
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
from huggingface_hub import constants, hf_api
from huggingface_hub.utils import _http

_NAME = r"(?P<name>[^/]+/[^/]+)"
_FILE = re.compile(rf"/(?:(?P<kind>dataset)s/)?{_NAME}/(?P<call>resolve)/(?P<revision>[^/]+)/(?P<path>.+)")
_API = re.compile(
    rf"/api/(?P<kind>model|dataset)s/{_NAME}"
    r"(?:/(?P<call>revision|tree|paths-info)/(?P<revision>[^/]+)(?:/(?P<path>.+))?)?"
)


@dataclass
class Repository:
    commits: dict = field(default_factory=dict)  # the files of each, by name
    branches: dict = field(default_factory=dict)


@dataclass
class Fault:
    status: int | None
    pattern: str
    times: float
    code: str | None


class Hub(ThreadingHTTPServer):
    """`requests` holds lines such as "HEAD /owner/name/resolve/main/config.json". `waited` is the client's back-off."""

    def __init__(self, home, monkeypatch):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.home, self.cache = f"http://127.0.0.1:{self.server_port}", home, home / "hub"
        self.repositories, self.faults, self.requests, self.waited = {}, [], [], 0.0
        self._monkeypatch = monkeypatch

    def push(self, name, files, branch="main", kind="model"):
        """Commits a folder, or texts and bytes by name, as all that the branch holds. Returns the commit."""
        if isinstance(files, Path):
            paths = filter(Path.is_file, files.rglob("*"))
            files = {path.relative_to(files).as_posix(): path.read_bytes() for path in paths}
        repository = self.repositories.setdefault((kind, name), Repository())
        commit = sha1(f"{self.url} {kind} {name} {len(repository.commits)}".encode()).hexdigest()
        repository.commits[commit] = {
            key: data.encode() if isinstance(data, str) else data for key, data in files.items()
        }
        repository.branches[branch] = commit
        return commit

    def fail(self, status, pattern="", times=float("inf"), code=None):
        """Answers the requests whose line matches with `status` and the Hub's error `code`, or hangs up for None."""
        self.faults.append(Fault(status, pattern, times, code))

    def go_offline(self, offline=True):
        """As HF_HUB_OFFLINE does."""
        self._monkeypatch.setenv("HF_HUB_OFFLINE", str(int(offline)))
        self._monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        self._monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", offline)

    def reset(self):
        """Forgets the faults, the requests and the back-off. The repositories and the cache stay."""
        self.faults, self.requests, self.waited = [], [], 0.0

    def downloads(self):
        """The names of the files that were asked for whole."""
        found = (_FILE.fullmatch(line.removeprefix("GET ")) for line in self.requests)
        return sorted(match["path"] for match in found if match)

    def connect(self):
        """Points this process, and those that it starts, at this Hub and an empty cache."""
        patch = self._monkeypatch
        for name in filter(re.compile("HF_.*(CACHE|TOKEN)").fullmatch, list(os.environ)):
            patch.delenv(name)
        patch.setenv("HF_ENDPOINT", self.url)
        patch.setenv("HF_HOME", str(self.home))
        patch.setattr(constants, "ENDPOINT", self.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", self.url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(self.cache))
        patch.setattr(constants, "HF_TOKEN_PATH", str(self.home / "token"))
        patch.setattr(hf_api.api, "endpoint", self.url)
        patch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": self._count_wait}))
        for name, value in {
            "HF_ENDPOINT": self.url,
            "HUB_DATASETS_URL": self.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
            "HF_DATASETS_CACHE": self.home / "datasets",
            "DOWNLOADED_DATASETS_PATH": self.home / "datasets" / "downloads",
            "EXTRACTED_DATASETS_PATH": self.home / "datasets" / "extracted",
            "HF_UPDATE_DOWNLOAD_COUNTS": False,  # these two go to other hosts
            "USE_PARQUET_EXPORT": False,
        }.items():
            patch.setattr(datasets.config, name, value)
        self.go_offline(False)

    def _count_wait(self, seconds):
        self.waited += seconds


@contextmanager
def serving(home, monkeypatch):
    with Hub(home, monkeypatch) as hub:
        hub.connect()
        (thread := threading.Thread(target=hub.serve_forever, args=(0.01,))).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        form = parse_qs(f"{url.query}&{self.rfile.read(int(self.headers.get('Content-Length', 0))).decode()}")
        self.server.requests.append(line := f"{self.command} {unquote(url.path)}")
        for fault in self.server.faults:
            if fault.times and re.search(fault.pattern, line):
                fault.times -= 1
                return fault.status and self._refuse(fault.status, fault.code)

        match = _API.fullmatch(url.path) or _FILE.fullmatch(url.path)
        if not match or not (repository := self.server.repositories.get((match["kind"] or "model", match["name"]))):
            return self._refuse(404, "RepoNotFound")
        revision, path = unquote(match["revision"] or "main"), unquote(match["path"] or "")
        if (files := repository.commits.get(commit := repository.branches.get(revision, revision))) is None:
            return self._refuse(404, "RevisionNotFound")

        entries = _entries(files)
        if path and path not in (files if match["call"] == "resolve" else entries):
            return self._refuse(404, "EntryNotFound", {"X-Repo-Commit": commit})
        if match["call"] == "resolve":
            return self._send_file(files[path], {"X-Repo-Commit": commit, "ETag": f'"{entries[path]["oid"]}"'})
        if match["call"] == "paths-info":
            return self._send_json([entries[name] for name in form["paths"] if name in entries])
        if match["call"] == "tree":
            depth = ".+" if form.get("recursive", [""])[0].lower() == "true" else "[^/]+"
            inside = re.compile(re.escape(path and f"{path}/") + depth)
            return self._send_json([entry for name, entry in entries.items() if inside.fullmatch(name)])
        return self._send_json({"id": match["name"], "sha": commit, "siblings": [{"rfilename": n} for n in files]})

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass

    def _refuse(self, status, code, headers=None):
        self._send(status, b"", ({"X-Error-Code": code} if code else {}) | (headers or {}))

    def _send_json(self, content):
        self._send(200, json.dumps(content).encode(), {"Content-Type": "application/json"})

    def _send_file(self, data, headers):
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self._send(200, data, headers)
        part = data[(start := int(span[1])) : int(span[2] or len(data)) + 1]
        return self._send(206, part, headers | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}"})

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _entries(files):
    """As the Hub lists files and their folders."""
    folders = {parent.as_posix() for name in files for parent in Path(name).parents[:-1]}
    return {name: {"type": "directory", "path": name, "oid": "0" * 40, "size": 0} for name in sorted(folders)} | {
        name: {"type": "file", "path": name, "oid": sha1(data).hexdigest(), "size": len(data)}
        for name, data in sorted(files.items())
    }
