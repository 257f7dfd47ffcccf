"""Checkpoints by name, from a small stand-in for the Hugging Face Hub."""

import json
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants
from safetensors.numpy import save as saved

import npusim
from tests.llm.checkpoints import TOKENS, assert_close, config_of, forward


def commit(revision):
    return sha1(revision.encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """Serves `owner/model`, whose files are in `server.revisions`, and the gated `owner/gated`."""

    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/")[2:]
        name, kind, revision, *path = parts if len(parts) > 1 else (*parts, "revision", "main")
        revision = {commit(x): x for x in self.server.revisions}.get(revision, revision)
        files = self.server.revisions.get(revision)
        if name not in ("model", "gated"):
            self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif files is None:
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif kind == "revision":
            about = {"id": name, "sha": commit(revision), "siblings": [{"rfilename": x} for x in files]}
            self.answer(200, json.dumps(about).encode())
        elif kind == "tree":
            tree = [
                {"type": "file", "path": x, "size": len(files[x]), "oid": commit(revision + x)} for x in files
            ]
            self.answer(200, json.dumps(tree).encode())
        elif name == "gated":
            self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            self.server.fetched.add(path := "/".join(path))
            self.answer(
                200, files[path], {"X-Repo-Commit": commit(revision), "ETag": commit(revision + path)}
            )

    do_HEAD = do_GET

    def answer(self, code, body, headers=None):
        self.send_response(code)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.revisions, server.fetched = {"main": {"config.json": json.dumps(config_of()).encode()}}, set()
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path),
        }
        for name, value in (
            settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        ).items():
            monkeypatch.setattr(constants, name, value)
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("sharded", [False, True])
def test_only_the_files_that_are_read_are_downloaded(sharded, hub, tiny):
    _, config, weights = tiny
    files = hub.revisions["main"]
    files["part[1].safetensors" if sharded else "model.safetensors"] = saved(weights)
    if sharded:
        index = {"weight_map": dict.fromkeys(weights, "part[1].safetensors")}
        files["model.safetensors.index.json"] = json.dumps(index).encode()
    needed = set(files)
    spare = ["adapter_model.safetensors", "pytorch_model.bin", "onnx/model.safetensors", "trainer_state.json"]
    files |= dict.fromkeys(spare, b"unused")
    npusim.llm.estimate("owner/model", new_tokens=1)
    assert hub.fetched == {"config.json"}
    assert_close(npusim.llm.load("owner/model").logits(TOKENS), forward(config, weights, TOKENS))
    assert hub.fetched == needed


def test_a_name_may_end_in_a_revision(hub):
    hub.revisions["v1.5"] = {"config.json": json.dumps(config_of(num_hidden_layers=3)).encode()}
    for revision, layers in (("", 2), ("@v1.5", 3), (f"@{commit('main')}", 2)):
        assert len(npusim.load(f"owner/model{revision}").states) == 2 * layers


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("owner/gated", "is gated: ask for access at https://huggingface.co/owner/gated, then log in"),
        ("owner/other", "check its name, or if it is private, log in"),
        ("owner/model@v9", "no branch, tag or commit 'v9'"),
    ],
)
def test_a_refusal_of_the_hub_says_what_to_do(name, advice, hub, cli):
    outcome = cli("estimate", name)
    assert outcome.code == 2 and advice in " ".join(outcome.err.split())
