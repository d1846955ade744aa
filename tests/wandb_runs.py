"""Read offline W&B runs back, and stand in for the hosted service on a local port."""

import contextlib
import gzip
import json
import re
import subprocess
import sys
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Logged:
    run: dict
    history: list

    @property
    def config(self):
        return self.run["config"]["update"]

    def points(self, x, y):
        return [(row[x], row[y]) for row in self.history if x in row and y in row]


def read_back(root):
    """Every offline run under `root`, by its name."""
    logged = {}
    for path in sorted(root.glob("wandb/offline-run-*/*.wandb")):
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", path]
        records = [
            json.loads(line) for line in subprocess.check_output(command, timeout=120).splitlines()
        ]
        run = next(record["run"] for record in records if record["type"] == "run")
        history = [record["history"]["item"] for record in records if record["type"] == "history"]
        logged[run["display_name"]] = Logged(run, history)
    return logged


class Service(BaseHTTPRequestHandler):
    """A fake: just enough of W&B's GraphQL for the real client to keep runs and views."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)
        operation = re.search(r"(?:query|mutation) (\w+)", request.get("query", ""))
        given = request.get("variables")
        refusal = operation and self.server.refuses(operation[1], given)
        if refusal:
            status, content = refusal[0], {"errors": [{"message": refusal[1]}]}
        else:
            status, content = 200, {"data": self.answer(operation[1], given) if operation else {}}
        if chunk := request.get("files", {}).get("wandb-history.jsonl"):
            # As the service does, it writes from the client's offset, over whatever was there.
            lines = self.server.history.setdefault(self.path.split("/")[-2], [])
            lines[chunk["offset"] : chunk["offset"] + len(chunk["content"])] = chunk["content"]
        reply = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()

    def answer(self, operation, given):
        views = self.server.views
        self.server.calls.append((operation, given))
        if operation == "UpsertView2":
            assert (given["name"] in views) == ("id" in given)
            view = {"id": f"id-{given['name']}", "updatedAt": "2030-01-01T00:00:00"}
            views[given["name"]] = given | view
            return {"upsertView": {"view": views[given["name"]]}}
        if operation == "View":
            found = [{"node": view} for name, view in views.items() if name == given["viewName"]]
            return {"project": {"allViews": {"edges": found}}}
        if operation == "RunResumeStatus" and (lines := self.server.history.get(given["name"])):
            bucket = {"id": "1", "name": given["name"], "historyLineCount": len(lines)}
            bucket |= {"historyTail": json.dumps(lines[-1:]), "eventsTail": "[]", "config": "{}"}
            bucket |= {"summaryMetrics": lines[-1], "wandbConfig": '{"t": {}}'}
            return {"model": {"bucket": bucket | {"eventsLineCount": 0, "logLineCount": 0}}}
        if operation == "UpsertBucket":
            project = {"name": given.get("project"), "entity": {"name": given.get("entity")}}
            bucket = {"id": "1", "name": given.get("name"), "project": project}
            return {"upsertBucket": {"bucket": bucket}}
        if operation == "CreateRunFiles":
            files = [{"name": name, "uploadUrl": self.server.url} for name in given["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "1", "entity": "team", "username": "user"}}

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def service():
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.calls, server.views, server.history = [], {}, {}
        server.refuses = lambda operation, given: None  # or a status and a message
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
