"""Reads what W&B's real client has written offline, or has sent to a small server on loopback."""

import gzip
import json
import struct
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import psutil

import raytrainer as rt

_BLOCK_BYTES, _HEADER_BYTES = 32768, 7


def _records(file):
    """Yield the records of a `.wandb` file, which is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, record = file.read_bytes(), _HEADER_BYTES, b""
    while position < len(data):
        if (left := -position % _BLOCK_BYTES) and left < _HEADER_BYTES:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        position += _HEADER_BYTES + length
        record += data[position - length : position]
        if kind in (1, 4):  # A whole record, or its last fragment.
            yield Record.FromString(record)
            record = b""


def _as_dict(items):
    values = {}
    for item in items:
        *parents, key = item.nested_key or [item.key]
        inner = values
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[key] = json.loads(item.value_json)
    return values


def offline_runs(folder):
    """Return the offline runs under a folder."""
    runs = []
    for file in sorted(Path(folder).rglob("*.wandb")):
        by_kind = defaultdict(list)
        for record in _records(file):
            kind = record.WhichOneof("record_type")
            by_kind[kind].append(getattr(record, kind))
        runs.append(
            SimpleNamespace(
                info=by_kind["run"][0],
                kinds=set(by_kind),
                files=file.parent / "files",
                rows=[_as_dict(row.item) for row in by_kind["history"]],
                config=_as_dict(item for c in by_kind["config"] for item in c.update),
                summary=_as_dict(item for s in by_kind["summary"] for item in s.update),
                exit_codes=[record.exit_code for record in by_kind["exit"]],
            )
        )
    return runs


def points(rows, name):
    """Return the steps and values that W&B's rows have for a name, in the order of the rows."""
    return [(row["step"], row[name]) for row in rows if name in row]


def assert_copy_of(rows, path):
    """Assert that W&B's rows have each loss of a run once, with `every_steps=1`."""
    run = rt.open_run(path)
    assert [row["_step"] for row in rows] == list(range(len(rows)))
    assert points(rows, "step/loss") == points(run.steps().to_pylist(), "loss")
    for name in ("train/loss", "valid/loss"):
        assert points(rows, name) == points(run.history, name)


def client_processes():
    """Return the live processes of W&B's client that stem from this test session."""
    found = []
    for process in psutil.process_iter(["cmdline", "environ"]):
        is_ours = (process.info["environ"] or {}).get("HOME") == str(Path.home())
        command = " ".join(process.info["cmdline"] or ())
        if is_ours and ("wandb-core" in command or "client_process" in command):
            found.append(process)
    return found


class WandBServer:
    """Answers the requests with which W&B's client creates, resumes and fills runs.

    Like W&B, it stores each line of a run's history at the offset that the client names. While
    `status` is set, it answers the requests whose path contains `failing` with that status.
    """

    def __init__(self):
        self.runs, self.requests, self.status, self.failing = {}, [], None, ""
        owner = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if self.headers.get("Content-Encoding") == "gzip":
                    body = gzip.decompress(body)
                status = (owner.failing in self.path and owner.status) or 200
                owner.requests.append((self.path, body, status))
                reply = json.dumps(owner.answer(self.path, body) if status == 200 else {}).encode()
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

            do_PUT = do_POST  # noqa: N815

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.uri = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, path, body):
        if path.endswith("/file_stream"):
            return self._stream(self.runs[path.split("/")[-2]], json.loads(body))
        if path != "/graphql":
            return {}
        request = json.loads(body)
        query, variables = request["query"], request.get("variables") or {}
        if "upsertBucket" in query:
            return {"data": {"upsertBucket": {"bucket": self._upsert(variables)}}}
        if "RunResumeStatus" in query:
            return {"data": {"model": {"bucket": self._resume_status(variables["name"])}}}
        if "createRunFiles" in query:
            files = [{"name": n, "uploadUrl": f"{self.uri}/upload/{n}"} for n in variables["files"]]
            return {"data": {"createRunFiles": {"runID": "", "uploadHeaders": [], "files": files}}}
        return {"data": {"viewer": {"id": "1", "entity": "me", "username": "me", "flags": "{}"}}}

    def _upsert(self, variables):
        name = variables.get("name") or variables["id"]
        run = self.runs.setdefault(name, SimpleNamespace(rows=[], fields={}, exit_code=None))
        run.fields |= {key: value for key, value in variables.items() if value is not None}
        project = {"id": "1", "name": run.fields["project"], "entity": {"id": "1", "name": "me"}}
        return {"id": name, "name": name, "project": project, "historyLineCount": len(run.rows)}

    def _resume_status(self, name):
        if (run := self.runs.get(name)) is None:
            return None
        return {
            "id": name,
            "name": name,
            "historyLineCount": len(run.rows),
            "eventsLineCount": 0,
            "logLineCount": 0,
            "historyTail": json.dumps([json.dumps(row) for row in run.rows[-1:]]),
            "eventsTail": "[]",
            "summaryMetrics": "{}",
            "config": run.fields.get("config", "{}"),
            "wandbConfig": '{"t": 1}',
        }

    def _stream(self, run, request):
        if chunk := request.get("files", {}).get("wandb-history.jsonl"):
            start, lines = chunk["offset"], chunk["content"]
            run.rows[start : start + len(lines)] = map(json.loads, lines)
        if request.get("complete"):
            run.exit_code = request["exitcode"]
        return {}
