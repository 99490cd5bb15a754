"""Fetching through the real hub client, from a small hub served on this host."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import hf_hub_url

from tests.formats.checkpoints import CONFIG, write_checkpoint
from vkbackend.errors import Error, SettingError
from vkbackend.formats.gguf_file import GGUFFile
from vkbackend.formats.hub import fetch_model, fetch_source

COMMIT = "a" * 40
GGUF_FILES = [
    "mmproj-F16.gguf",
    "m-Q4_K_M.gguf",
    "m-Q4_K.gguf",
    "m.q8_0.gguf",
    "m-BF16.gguf",
    "m-UD-IQ2_M.gguf",
    "big/m-F32-00001-of-00002.gguf",
    "big/m-F32-00002-of-00002.gguf",
]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        files, path = self.server.files, self.path.partition("?")[0]
        self.server.requests.append(path)
        if path == "/api/models/owner/name":
            listing = {"id": "owner/name", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            body = json.dumps(listing).encode()
        else:
            body = files.get(path.split("/", 5)[-1]) if path.startswith("/owner/name/resolve/") else None
        self.send_response(404 if body is None else 200)
        body = body or b""
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.requests = {}, []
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

    yield SimpleNamespace(files=server.files, requests=server.requests, stop=stop)
    stop()


def publish_checkpoint(hub, folder):
    hub.files.update({path.name: path.read_bytes() for path in write_checkpoint(folder, shards=2).iterdir()})


@pytest.mark.parametrize(
    ("quant", "file"),
    [("", "m-Q4_K_M.gguf"), (":q4_k", "m-Q4_K.gguf"), (":Q8_0", "m.q8_0.gguf"), (":IQ2_M", "m-UD-IQ2_M.gguf")],
)
def test_the_named_quantization_is_fetched_once_with_progress(quant, file, hub, capfd):
    hub.files.update({name: name.encode() for name in GGUF_FILES})
    reports = []
    path = fetch_model(f"owner/name{quant}", lambda *report: reports.append(report))
    assert path.read_text() == file
    assert reports[-1] == (f"Downloading {file}", len(file), len(file))
    assert capfd.readouterr() == ("", "")
    hub.stop()
    assert fetch_model(f"owner/name{quant}") == path


def test_a_quantization_that_cannot_be_had_lists_the_others(hub):
    hub.files.update({name: name.encode() for name in GGUF_FILES})
    with pytest.raises(Error, match=r"no F16 file.*BF16, F32, Q4_K, Q4_K_M, Q8_0, UD-IQ2_M"):
        fetch_model("owner/name:F16")
    with pytest.raises(Error, match="splits F32 into several files"):
        fetch_model("owner/name:F32")


def test_safetensors_are_converted_once_and_work_offline(hub, tmp_path):
    publish_checkpoint(hub, tmp_path / "source")
    labels = []
    path = fetch_model("owner/name", lambda label, done, total: labels.append(label))
    assert {"Downloading model-1.safetensors", "Converting"} <= set(labels)
    with pytest.raises(Error, match="F16, Q8_0, Q4_0"):
        fetch_model("owner/name:Q4_K_M")
    hub.stop()
    assert fetch_model("owner/name:f16", lambda *report: pytest.fail("worked again")) == path
    for model, type_name in ((path, "F16"), (fetch_model("owner/name:q8_0"), "Q8_0")):
        with GGUFFile(model) as file:
            assert file.tensors["output.weight"].type.name == type_name


def test_another_architecture_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    publish_checkpoint(hub, tmp_path / "source")
    hub.files["config.json"] = json.dumps(CONFIG | {"model_type": "bert"}).encode()
    with pytest.raises(Error, match="model_type is bert"):
        fetch_source("owner/name")
    assert not any("safetensors" in path for path in hub.requests)


def test_a_missing_repository_and_an_unreachable_hub(hub):
    with pytest.raises(Error, match="the hub has no owner/other"):
        fetch_model("owner/other")
    hub.stop()
    with pytest.raises(Error, match=r"can't download owner/name.*connection"):
        fetch_model("owner/name")


@pytest.mark.parametrize("spec", ["", "a/b/c", "../b", "a/b:", "a/b:../c", "a b"])
def test_a_malformed_name_is_a_setting_error(spec, hub):
    with pytest.raises(SettingError, match="OWNER/NAME"):
        fetch_model(spec)


def test_a_folder_is_its_own_source(hub, tmp_path):
    assert fetch_source(tmp_path) == tmp_path
    with pytest.raises(Error, match="does not exist"):
        fetch_source(tmp_path / "absent")
    assert not hub.requests
