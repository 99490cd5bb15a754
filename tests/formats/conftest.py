"""A small hub served on this host, for the real hub client to fetch from."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import hf_hub_url

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    """The hub's listing and its files. A download takes the next of `faults`, which alters the bytes that it sends."""

    def do_GET(self):
        hub, (file, start, body) = self.server.hub, self.do_HEAD()
        if file in hub.files:
            hub.downloads.append((file, start))
            body = hub.faults.pop(0)(body) if hub.faults else body
        with suppress(ConnectionError):
            self.wfile.write(body)

    def do_HEAD(self):
        hub, path = self.server.hub, self.path.partition("?")[0]
        hub.requests.append(path)
        file = path.split("/", 5)[-1] if path.startswith("/owner/name/resolve/") else None
        body = hub.files.get(file)
        if path == "/api/models/owner/name":
            listing = {"id": "owner/name", "sha": COMMIT, "siblings": [{"rfilename": name} for name in hub.files]}
            body = json.dumps(listing).encode()
        start = int(self.headers.get("Range", "0").strip("bytes=-")) if hub.serves_ranges else 0
        self.send_response(404 if body is None else 206 if start else 200)
        body = body or b""
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        self.send_header("Content-Length", str(len(body) - start))
        # Small files live in Git, and are known by a SHA-1.
        digest = hashlib.sha1 if path.endswith(".json") else hashlib.sha256
        self.send_header("ETag", f'"{digest(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return file, start, body[start:]

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.hub = SimpleNamespace(files={}, requests=[], downloads=[], faults=[], serves_ranges=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    assert hf_hub_url("owner/name", "file").startswith(endpoint), "downloads would leave this host"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name, **options: tmp_path / name)

    def stop():
        server.shutdown()
        server.server_close()

    server.hub.stop = stop
    yield server.hub
    stop()
