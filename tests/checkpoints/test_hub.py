"""`load` with a hub id, through the real client, against a small hub that each test serves on the loopback address."""

import hashlib
import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

from jax_ssm import models
from jax_ssm._core.checks import Arguments
from jax_ssm.models._checkpoint.folder import open_folder
from tests.checkpoints.folders import INDEX, assert_same_weights, contents, other_files, save

ID = "lab/tiny"


class Hub(ThreadingHTTPServer):
    """Holds one model. It drops the connection of any request whose path contains `broken`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.branches, self.downloads, self.broken = {}, {}, [], None

    def publish(self, files, branch="main"):
        self.branches[branch] = commit = f"{len(self.commits):040x}"
        self.commits[commit] = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if hub.broken is not None and hub.broken in path:
            return None
        if path.startswith(f"/api/models/{ID}"):
            revision, name = path.partition("/revision/")[2] or "main", None
        elif path.startswith(f"/{ID}/resolve/"):
            revision, name = path.removeprefix(f"/{ID}/resolve/").split("/", 1)
        else:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        commit = hub.branches.get(revision, revision)
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if name is None:
            info = {"id": ID, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            return self.reply(200, {}, json.dumps(info).encode())
        if self.command == "GET":
            hub.downloads.append(name)
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[name]).hexdigest()}, files[name])

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
        huggingface_hub.close_session()  # a new one reads the proxy settings again
        yield server
        huggingface_hub.close_session()
        server.shutdown()


@pytest.fixture
def files(folder):
    return contents(folder)


def test_only_what_is_needed_is_downloaded_and_only_once(hub, model, files, tmp_path):
    companions = {"tokenizer.json": "{}", "additional_chat_templates/rag.jinja": "{{ 1 }}"}
    unneeded = ["pytorch_model.bin", "model-best.safetensors", "onnx/config.json", "onnx/tokenizer.json"]
    hub.publish(files | companions | dict.fromkeys(unneeded, "unneeded"))
    models.load(ID)
    loaded = models.load(ID)
    assert sorted(hub.downloads) == sorted(files | companions)
    assert_same_weights(loaded, model)
    models.save(loaded, tmp_path / "copy")
    assert other_files(tmp_path / "copy") == companions


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"model_type": "gpt2"}, {}, 'model_type is "gpt2"'),
        ({"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 3, "intermediate_size": 8}, {}, "3"),
        ({"eos_token_id": "2"}, {}, "eos_token_id"),
        ({}, {"implementation": "fast"}, "implementation"),
    ],
)
def test_the_config_and_options_are_checked_before_any_weight_is_downloaded(
    hub, model, files, changes, options, message
):
    hub.publish(files | {"config.json": json.dumps(model.config | changes)})
    with pytest.raises(ValueError, match=message):
        models.load(ID, **options)
    assert hub.downloads == ["config.json"]


def test_a_pickle_is_not_downloaded_without_pytorch(hub, files, monkeypatch):
    hub.publish({"config.json": files["config.json"], "pytorch_model.bin": "large"})
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match="needs PyTorch"):
        models.load(ID)
    assert hub.downloads == ["config.json"]


def test_shards_are_fetched_by_the_names_in_the_index(hub, model, tmp_path):
    save(model, tmp_path / "sharded", sharded=True)
    files = {name.replace("model-", "parts/[w] "): data for name, data in contents(tmp_path / "sharded").items()}
    hub.publish(files | {INDEX: files[INDEX].replace(b"model-", b"parts/[w] ")})
    assert_same_weights(models.load(ID), model)


def test_revisions(hub, model, files):
    def version(number):
        return files | {"config.json": json.dumps(model.config | {"version": number})}

    first = hub.publish(version(1))
    hub.publish(version(2))
    hub.publish(version(3), branch="next")
    for hub.broken in None, "/":
        assert [models.load(ID, revision=each).config["version"] for each in (first, None, "next")] == [1, 2, 3]


@pytest.mark.parametrize("how", ["no network", "HF_HUB_OFFLINE"])
def test_offline_with_what_is_needed_in_the_cache(hub, model, files, monkeypatch, how):
    hub.publish(files | {"README.md": "", "tokenizer.json": "{}"})
    for name in files:  # as another library would leave the cache
        huggingface_hub.hf_hub_download(ID, name)
    hub.broken = "/"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", how == "HF_HUB_OFFLINE")
    assert_same_weights(models.load(ID), model)


def test_the_tokenizers_folder_comes_without_weights(hub, files):
    hub.publish(files | {"tokenizer.json": "{}"}, branch="next")
    for hub.broken in None, "/":
        with open_folder(Arguments("test"), ID, "next") as folder:
            assert folder.read(folder.find(["tokenizer*"])) == {"tokenizer.json": b"{}"}
            assert not folder.is_on_disk("model.safetensors")


def test_each_failure_is_one_line(hub, files):
    def message(name=ID, **options):
        with pytest.raises(OSError, match=r"\Aload: .*\Z") as error:
            models.load(name, **options)
        return str(error.value)

    hub.publish(files)
    assert "the hub has no such model" in message("lab/other")
    assert "the hub has no revision 'v9'" in message(revision="v9")
    assert "neither a folder nor a hub id" in message("./no/such/folder")
    hub.broken = "/"
    assert "not a folder or in the cache, and the request to the hub failed" in message()
    hub.broken = "model.safetensors"
    assert "could not download model.safetensors of lab/tiny: the request to the hub failed" in message()
    hub.broken = "/"
    assert "the cached copy of lab/tiny has no weights" in message()
