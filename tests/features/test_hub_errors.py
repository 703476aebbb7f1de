"""The real Hub client against a mock Hub on the loopback interface."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import close_session, constants

from capcli.config.recipe import EncoderChoice
from capcli.errors import CapcliError
from capcli.features.encoders.hub import Repository
from capcli.features.encoders.network import GridNetwork

COMMIT = "c" * 40
ERRORS_BY_OWNER = {
    "gated": (401, "GatedRepo", "Access to model gated/model is restricted."),
    "missing": (404, "RepoNotFound", "Repository not found"),
    "blocked": (403, "Forbidden", "This token lacks read permission"),
}


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps({"model_type": "vit"}).encode()
        status, code, message = ERRORS_BY_OWNER.get(self.path.split("/")[1], (200, "", ""))
        self.send_response(status)
        if code:
            self.send_header("X-Error-Code", code)
            self.send_header("X-Error-Message", message)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", '"0"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def mock_hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        # A host name resolves to a list of addresses, which the client tries under `select`.
        endpoint = f"http://localhost:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1_500_000_000)
        close_session()
        yield
        server.shutdown()


def test_download_succeeds_with_timeouts_that_overflow_select():
    repository = Repository.find(EncoderChoice(encoder="hf:public/model"))
    assert (repository.model_type, repository.revision) == ("vit", COMMIT)


@pytest.mark.parametrize("prefix", ["hf:", "hf-hub:"])
@pytest.mark.parametrize(
    ("owner", "expected"),
    [
        ("gated", "gated/model is restricted. Accept its terms at huggingface.co/gated/model"),
        ("missing", "HTTP 404: Repository not found. Check the name."),
        ("blocked", "HTTP 403: This token lacks read permission."),
    ],
)
def test_error_quotes_hub_reason(prefix, owner, expected):
    with pytest.raises(CapcliError, match=expected):
        GridNetwork(EncoderChoice(encoder=f"{prefix}{owner}/model"))


@pytest.mark.parametrize("name", ["owner/model", "https://huggingface.co/owner/model"])
def test_model_name_without_prefix_gets_hint(cli, name):
    assert "write hf:owner/model." in cli("export", "-m", name, status=1).err


def test_model_directory_without_prefix_gets_hint(cli, tiny_vlm):
    assert f"write hf:{tiny_vlm}." in cli("export", "-m", tiny_vlm, status=1).err


def test_encoder_name_without_prefix_gets_hint():
    with pytest.raises(CapcliError, match="needs a prefix: hf:owner/model"):
        GridNetwork(EncoderChoice(encoder="owner/model"))
