"""A stand-in for the Hugging Face hub, which tests cannot count on: one folder as any repo."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "0123456789abcdef0123456789abcdef01234567"
HANG_UP = object()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        path = unquote(url.path)
        hub.requests.append(path)
        hub.downloads += [path] if self.command == "GET" and "/resolve/" in path else []
        named = (folder for repo, folder in hub.repos.items() if f"/{repo}/" in f"{path}/")
        self.folder = next(named, hub.folder)
        if (refusal := hub.refuses(self.command, path)) is HANG_UP:
            self.close_connection = True
        elif refusal:
            self._send(refusal[0], b"", refusal[1])
        elif file := re.search(r"/resolve/\w+/(.+)", path):
            self._file(file[1])
        elif tree := re.search(r"/tree/\w+/?(.*)", path):
            folder = self.folder / tree[1]
            if not folder.is_dir():
                return self._missing()
            found = folder.glob("**/*" if "recursive=true" in url.query.lower() else "*")
            self._json([self._entry(file) for file in sorted(found)])
        else:
            self._json({"id": "owner/name", "sha": COMMIT})
        return None

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self._json([])

    def _entry(self, file):
        return {
            "type": "file" if file.is_file() else "directory",
            "path": str(file.relative_to(self.folder)),
            "size": file.stat().st_size,
            "oid": COMMIT,
        }

    def _file(self, name):
        file = self.folder / name
        if not file.is_file():
            return self._missing()
        body, status = file.read_bytes(), 200
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}
        if span := re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            body, status = body[int(span[1]) : int(span[2]) + 1], 206
        return self._send(status, body, headers, drop=self.server.drops(name))

    def _missing(self):
        self._send(404, b"", {"X-Error-Code": "EntryNotFound"})

    def _json(self, value):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _send(self, status, body, headers, drop=False):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if drop else body)


@contextmanager
def loopback_hub(folder, home):
    """Yield a server with `.env` for its clients, `.requests` and `.downloads`.

    `.repos` gives a repo another folder. `.drops(name)` may be replaced, and so may
    `.refuses(method, path)`, to return a status and headers, or `HANG_UP`.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.folder, hub.requests, hub.drops = folder, [], lambda name: False
        hub.repos, hub.downloads, hub.refuses = {}, [], lambda method, path: None
        hub.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1",
            "USE_TORCH": "0",
        }
        threading.Thread(target=hub.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
