"""ModelScope's real client, against a stand-in on loopback for the two routes that it downloads with."""

import hashlib
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
from click.testing import CliRunner
from modelscope_hub import _download, _legacy_api, config

from cosyexport.bundle.hub.card import Credit
from cosyexport.bundle.manifest import Source
from cosyexport.checkpoint.source import open_checkpoint
from cosyexport.cli import main
from cosyexport.errors import CosyExportError

REPO = "iic/voice"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        self.server.paths.append(url.path)
        files = self.server.revisions.get(query.get("Revision"))
        if self.server.status != 200 or files is None or not url.path.startswith(f"/api/v1/models/{REPO}/repo"):
            self.reply(b'{"Message": "No"}', 404 if self.server.status == 200 else self.server.status)
        elif url.path.endswith("/files"):
            listed = [
                {"Path": name, "Type": "blob", "Size": len(content), "Sha256": hashlib.sha256(content).hexdigest()}
                for name, content in files.items()
            ]
            folder = {"Path": "CosyVoice-BlankEN", "Type": "tree", "Size": 0}
            self.reply(json.dumps({"Code": 200, "Data": {"Files": [folder, *listed]}}).encode())
        else:
            name = query["FilePath"]
            self.server.downloads.append(name)
            self.reply(files[name][::-1] if name == self.server.damaged else files[name])

    def reply(self, body, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def server(tiny_checkpoint, tmp_path, monkeypatch):
    files = {name: path.read_bytes() for name, path in tiny_checkpoint.files.items() if name != "llm.pt"}
    files |= {"llm.pt": files["hift.pt"], "CosyVoice-BlankEN/model.safetensors": b"unused"}
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.revisions = {"master": files, "v2": files | {"spk2info.pt": files["hift.pt"]}}
    vars(server).update(status=200, damaged=None, downloads=[], paths=[])
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    environment = {
        name: value for name, value in os.environ.items() if "MODELSCOPE" not in name and "proxy" not in name.lower()
    }
    environment["MODELSCOPE_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
    environment["MODELSCOPE_CACHE"] = str(tmp_path / "cache")
    environment["MODELSCOPE_HOME"] = str(tmp_path / "home")
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(config, "_default_config", None)
    monkeypatch.setattr(_legacy_api, "REPO_TREE_PAGE_MAX_ATTEMPTS", 1)  # the client pauses between its attempts
    monkeypatch.setattr(_download, "DOWNLOAD_HASH_RETRY_TIMES", 1)
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()


def open_it(model=REPO, **options):
    return open_checkpoint(model, source="modelscope", **options)


def test_fetches_only_what_is_needed_and_only_once(server, tiny_checkpoint, tmp_path, capsys):
    (tmp_path / "iic").mkdir()  # with --source, this does not make the id a mistyped path
    checkpoint = open_it()
    assert checkpoint.dims == tiny_checkpoint.dims
    assert checkpoint.hashes()["flow.pt"] == tiny_checkpoint.hashes()["flow.pt"]
    open_it()
    assert sorted(server.downloads) == sorted(tiny_checkpoint.files)
    assert all(path.startswith(f"/api/v1/models/{REPO}/") for path in server.paths)  # no look-up of a cloud region
    assert "\r" not in capsys.readouterr().err


def test_a_revision_is_followed_and_the_id_is_not_passed_off_as_hugging_faces(server):
    checkpoint = open_it(revision="v2")
    assert checkpoint.named_voices.name == "spk2info.pt"
    assert (checkpoint.name, checkpoint.revision) == (f"{REPO} (ModelScope)", "v2")
    assert Credit.of_source(Source(checkpoint.name, checkpoint.is_hub_id)).base_model is None


def test_the_cache_serves_when_the_service_is_down_but_not_when_it_refuses(server, caplog):
    hashes = open_it().hashes()
    server.status = 503
    assert open_it().hashes() == hashes
    assert "using the cached" in caplog.text
    with pytest.raises(CosyExportError, match="out of reach"):
        open_it(revision="v2")
    server.status = 403
    with pytest.raises(CosyExportError, match=r"refused.*MODELSCOPE_API_TOKEN"):
        open_it()


def test_a_damaged_download_is_not_kept(server):
    server.damaged = "campplus.onnx"
    with pytest.raises(CosyExportError, match=r"campplus\.onnx.*damaged"):
        open_it()
    server.damaged = None
    assert open_it().speaker_encoder.read_bytes() == server.revisions["master"]["campplus.onnx"]


@pytest.mark.parametrize("arguments", [["iic/typo"], [REPO, "--revision", "v9"]])
def test_what_is_not_there_gets_one_message(server, arguments):
    result = CliRunner().invoke(main, ["export", *arguments, "--source", "modelscope"])
    assert result.exit_code == 2
    assert "from ModelScope: it was not found" in result.output


def test_a_missing_client_is_named(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "modelscope_hub", None)
    with pytest.raises(CosyExportError, match=r"pip install '\.\[modelscope\]'"):
        open_it()
