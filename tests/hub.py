"""A stand-in for the hub on the loopback interface, with the faults that mirrors have."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40
FAULTS = (
    "no description",
    "no description by commit",
    "no sizes",
    "lists files that it lacks",
    "another commit in the description",
    "no files by commit",
    "ignores ranges",
    "403 for a missing file",
)


class Hub:
    def __init__(self):
        self.repositories, self.faults, self.commit = {}, set(), COMMIT
        self.earlier = {}  # the folders of commits that main has moved on from
        self.requests = []  # (method, path, whether it asked for a range)

    @property
    def descriptions(self):
        return [path for _, path, _ in self.requests if path.startswith("/api/models")]

    @property
    def downloads(self):
        whole = (path for method, path, part in self.requests if method == "GET" and not part)
        return {path.rpartition("/")[2] for path in whole if "/resolve/" in path}

    def answer(self, path, byte_range):
        found = re.fullmatch(r"(/api/models)?/(\w+/[\w-]+)(?:/(\w+)/(\w+)/?(.*))?", path)
        if not found:
            return 404, {}, b""
        api, name, route, revision, file = found.groups()
        if name == "us/gated":
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if name not in self.repositories:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if revision not in (None, "main", self.commit, *self.earlier):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        folder = self.earlier.get(revision, self.repositories[name])
        if api:
            return self._describe(name, folder, route, revision)
        if revision != "main" and "no files by commit" in self.faults:
            return 404, {}, b""
        headers = {"X-Repo-Commit": self.commit if revision == "main" else revision}
        if not (folder / file).is_file():
            return (
                (403, {}, b"") if "403 for a missing file" in self.faults else (404, headers, b"")
            )
        body = (folder / file).read_bytes()
        headers["ETag"] = hashlib.sha1(body).hexdigest()
        if byte_range and "ignores ranges" not in self.faults:
            first, last = map(int, re.findall(r"\d+", byte_range))
            return 206, headers, body[first : last + 1]
        return 200, headers, body

    def _describe(self, name, folder, route, revision):
        by_commit = revision not in (None, "main") and "no description by commit" in self.faults
        if route == "tree" or by_commit or "no description" in self.faults:
            return 404, {}, b""
        names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
        if "lists files that it lacks" in self.faults:
            names += ["chat_template.jinja", "model.safetensors.index.json", "a-Q4_K_M.gguf"]
        sha = "d" * 40 if "another commit in the description" in self.faults else self.commit
        siblings = [{"rfilename": name} for name in names]
        return 200, {}, json.dumps({"id": name, "sha": sha, "siblings": siblings}).encode()


@contextlib.contextmanager
def running(hub):
    """Yield the hub's address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, byte_range = unquote(urlsplit(self.path).path), self.headers["Range"]
            hub.requests.append((self.command, path, bool(byte_range)))
            status, headers, body = hub.answer(path, byte_range)
            self.send_response(status)
            if "no sizes" not in hub.faults:
                headers["Content-Length"] = len(body)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
