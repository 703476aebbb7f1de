import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from scenes import ENCODER, render_scenes

from capcli.annotations.datasets.download import ARCHIVE_URLS, download_archives
from capcli.errors import CapcliError
from capcli.progress import SILENT


class ArchiveHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        offset = int(self.headers.get("Range", "bytes=0-")[6:-1]) * server.supports_ranges
        server.offsets.append(offset)
        self.send_response(206 if offset else 200)
        self.send_header("Content-Length", len(server.archive) - offset)
        self.end_headers()
        self.wfile.write(server.archive[offset : server.truncate_at])

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), ArchiveHandler) as server:
        server.offsets, server.truncate_at, server.supports_ranges = [], None, True
        server.urls = [f"http://127.0.0.1:{server.server_port}/data.zip"]
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def build_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, contents in files.items():
            archive.writestr(name, contents)
    return buffer.getvalue()


@pytest.mark.parametrize(("supports_ranges", "offsets"), [(True, [0, 500]), (False, [0, 0])])
def test_interrupted_download_resumes_and_completed_download_is_not_repeated(
    server, tmp_path, supports_ranges, offsets
):
    server.archive, server.truncate_at, server.supports_ranges = (
        build_zip({"images/a.jpg": "x" * 2000}),
        500,
        supports_ranges,
    )
    with pytest.raises(CapcliError, match="again to resume"):
        download_archives(server.urls, tmp_path, SILENT)
    server.truncate_at = None
    for _ in range(2):
        download_archives(server.urls, tmp_path, SILENT)
    assert (tmp_path / "images/a.jpg").read_text() == "x" * 2000
    assert server.offsets == offsets


def test_member_outside_root_is_rejected(server, tmp_path):
    server.archive = build_zip({"../outside.txt": "x"})
    with pytest.raises(CapcliError, match="outside"):
        download_archives(server.urls, tmp_path / "root", SILENT)
    assert not (tmp_path / "outside.txt").exists()


def test_preprocess_downloads_to_the_default_root(server, cli, tmp_path, monkeypatch):
    render_scenes(tmp_path / "scenes", 4)
    files = {f"Images/{path.name}": path.read_bytes() for path in tmp_path.glob("scenes/*.png")}
    server.archive = build_zip(
        files | {"captions.txt": (tmp_path / "scenes/captions.csv").read_bytes()}
    )
    monkeypatch.setitem(ARCHIVE_URLS, "flickr8k", server.urls)
    assert (
        cli("preprocess", "flickr8k", "--download", "--encoder", ENCODER, "--json").json()[
            "encoded"
        ]
        == 4
    )
    assert (tmp_path / "data/flickr8k/captions.txt").exists()
