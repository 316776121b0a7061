"""A Hugging Face Hub on loopback, with the answers that its client asks for."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

GATED = "Access to model acme/gated is restricted. You must have access to it. Please log in."

_API = re.compile(r"/api/(models|datasets)/([^/]+/[^/]+)(?:/(tree|revision)/([^/]+)/?)?")
_FILE = re.compile(r"/(?:(datasets)/)?([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.downloads = {}, []

    def publish(self, name, files, revision="main"):
        """`files` are bytes or paths, by their path in the repository."""
        files = {k: v if isinstance(v, bytes) else v.read_bytes() for k, v in files.items()}
        commit = _digest(repr(files).encode())
        self.repositories.setdefault(name, {}).update(
            dict.fromkeys((revision, commit), (commit, files))
        )


def _digest(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        if not (match := _API.fullmatch(path) or _FILE.fullmatch(path)):
            return self._refuse(404, "EntryNotFound")
        kind, name, verb, revision, *file = (unquote(each or "") for each in match.groups())
        revisions = self.server.repositories.get(f"datasets/{name}" if kind == "datasets" else name)
        if revisions is None:
            return self._refuse(404, "RepoNotFound")
        if (revision or "main") not in revisions:
            return self._refuse(404, "RevisionNotFound")
        commit, files = revisions[revision or "main"]
        if verb == "resolve":
            return self._file(name, commit, files, *file)
        if verb == "tree":
            answer = [
                {"type": "file", "path": each, "size": len(content), "oid": _digest(content)}
                for each, content in files.items()
            ]
        else:
            answer = {"id": name, "sha": commit, "siblings": [{"rfilename": f} for f in files]}
        return self._answer(200, json.dumps(answer).encode(), {})

    do_HEAD = do_GET

    def _file(self, name, commit, files, path):
        if name == "acme/gated":
            return self._refuse(401, "GatedRepo", GATED)
        if path not in files:
            return self._refuse(404, "EntryNotFound")
        if self.command == "GET":
            self.server.downloads.append(path)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_digest(files[path])}"'}
        return self._answer(200, files[path], headers)

    def _refuse(self, status, code, message=None):
        self._answer(status, b"", {"X-Error-Code": code, "X-Error-Message": message or code})

    def _answer(self, status, content, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass
