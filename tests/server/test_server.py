"""`capcli serve`, run as a subprocess on a free port."""

import http.client
import io
import json
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Event

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect
from scenes import write_table

import capcli
from capcli.config.decoding import DecodingConfig
from capcli.inference.predictions import Prediction, Query
from capcli.limits import MAX_HEADER_SECONDS, MAX_QUEUED_REQUESTS, MAX_REQUEST_BYTES
from capcli.server.worker import InferenceWorker

TOKEN = "a token of some length"


@contextmanager
def run_server(*arguments):
    command = [sys.executable, "-m", "capcli", "serve", "--port", "0", "--precision", "fp32"]
    with subprocess.Popen(
        [*command, *map(str, arguments)], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            address = next(
                filter(None, (re.search(r"http://\S+", line) for line in process.stderr))
            )
            with httpx.Client(base_url=address[0], trust_env=False, timeout=60) as client:
                yield client
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()


@pytest.fixture(scope="module")
def models(trained, tmp_path_factory):
    """The paths of a captioning model and a question-answering model."""
    directory = tmp_path_factory.mktemp("asked")
    rows = [
        (trained.images / scene.name, "what colour", scene.caption.split()[1])
        for scene in trained.scenes
    ]
    table = write_table(directory / "q.csv", [("image", "question", "answer"), *rows])
    capcli.preprocess("vqa", table, encoder="resnet18.a1_in1k", image_size=64, workspace=directory)
    question_model = capcli.train(
        width=32, epochs=15, lr=0.01, batch_size=16, workspace=directory
    ).model
    return trained.result.model, question_model


@pytest.fixture(scope="module")
def server(models):
    with run_server("-m", models[0], "-m", models[1]) as client:
        yield client


@pytest.fixture
def photo(trained):
    return trained.images / trained.scenes[0].name


def encode_png(size):
    Image.new("1", size).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def test_concurrent_responses_match_cli_output(cli, server, models, trained):
    paths = [trained.images / scene.name for scene in trained.scenes[:24]]
    cli_output = cli("caption", *paths, "-m", models[0], "--precision", "fp32", "--json").out
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(
            lambda path: server.post("/caption", files={"image": (path.name, path.read_bytes())}),
            paths,
        )
    for reply, line, path in zip(
        replies, map(json.loads, cli_output.splitlines()), paths, strict=True
    ):
        assert reply.json() == line | {
            "image": path.name,
            "log_prob": pytest.approx(line["log_prob"], abs=1e-3),
        }


@pytest.mark.parametrize(("route", "key"), [("/caption", "caption"), ("/ask", "answer")])
def test_each_uploaded_file_gets_a_result_unless_case_is_set(server, trained, route, key):
    files = [
        ("image", (scene.name, (trained.images / scene.name).read_bytes()))
        for scene in trained.scenes[:4]
    ]
    query = {"question": "what colour"} if route == "/ask" else {}
    single_results = [server.post(route, params=query, files=[file]).json() for file in files]
    expected = [(result["image"], result[key]) for result in single_results]
    results = server.post(route, params=query, files=files).json()
    assert [(result["image"], result[key]) for result in results] == expected
    assert len({text for _, text in expected}) > 1
    case_result = server.post(route, params=query | {"case": True}, files=files).json()
    assert case_result.keys() == single_results[0].keys()


def test_50_megapixel_photo_is_accepted(server, photo):
    Image.open(photo).resize((8160, 6144), Image.NEAREST).save(buffer := io.BytesIO(), "JPEG")
    assert server.post("/caption", content=buffer.getvalue()).status_code == 200


def test_connections_without_complete_header_time_out(server):
    address, request = ("127.0.0.1", server.base_url.port), b"GET /health HTTP/1.1\r\n"
    timeout = MAX_HEADER_SECONDS + 20
    with ExitStack() as stack:
        silent, partial, reused, uploading = (
            stack.enter_context(socket.create_connection(address, timeout)) for _ in range(4)
        )
        uploading.sendall(
            b"POST /caption HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\nx"
        )
        partial.sendall(request)
        reused.sendall(request + b"Host: localhost\r\n\r\n")
        response = http.client.HTTPResponse(reused)
        response.begin()
        assert json.loads(response.read())["status"] == "ok"
        reused.sendall(request)
        assert [client.recv(100) for client in (silent, partial, reused)] == [b""] * 3
        uploading.sendall(b"x")  # a slow body has a longer timeout
        assert uploading.recv(100).startswith(b"HTTP/1.1 422")


def test_ask_response_matches_cli_output(cli, server, models, photo):
    cli_output = cli(
        "ask",
        photo,
        "what colour",
        "--choice",
        "red",
        "--choice",
        "blue",
        "-m",
        models[1],
        "--precision",
        "fp32",
        "--json",
    ).json()
    reply = server.post(
        "/ask?question=what+colour&choice=red&choice=blue", content=photo.read_bytes()
    ).json()
    assert reply.keys() == cli_output.keys() and reply["answer"] == cli_output["answer"]
    assert reply["choices"] == pytest.approx(cli_output["choices"], abs=1e-3)


@pytest.mark.parametrize(
    ("status", "route", "overrides"),
    [
        (403, "/caption", {"headers": {"Host": "example.org"}}),
        (403, "/caption", {"headers": {"Origin": "http://example.org"}}),
        (403, "/caption", {"headers": {"Origin": "null"}}),
        (400, "/caption", {"content": b""}),
        (400, "/caption?image=photo.jpg", {}),
        (400, "/caption?beam=200", {}),
        (400, "/caption?beam=many", {}),
        (400, "/caption?prompt=hello", {}),
        (400, "/caption", {"headers": {"Content-Type": "multipart/form-data"}}),
        (400, "/ask", {}),
        (413, "/caption", {"content": bytes(MAX_REQUEST_BYTES + 1)}),
        (413, "/caption", {"content": (bytes(2**20) for _ in range(33))}),
        (422, "/caption", {"content": b"photo.jpg"}),
        (422, "/caption", {"content": encode_png((64, 64))[:-30]}),
        (422, "/caption", {"content": encode_png((13_000, 13_000))}),
    ],
)
def test_invalid_request_is_rejected_and_next_request_succeeds(
    server, photo, status, route, overrides
):
    reply = server.post(route, **{"content": photo.read_bytes()} | overrides)
    assert reply.status_code == status and reply.json()["detail"]
    assert server.post("/caption", content=photo.read_bytes()).status_code == 200


def test_full_queue_returns_503_until_clients_disconnect(server, photo):
    request_head = b"POST /caption HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n"
    request_head += b"Expect: 100-continue\r\n\r\n"
    with ExitStack() as stack:
        for _ in range(MAX_QUEUED_REQUESTS):
            client = stack.enter_context(
                socket.create_connection(("127.0.0.1", server.base_url.port))
            )
            client.sendall(request_head)
            assert b"100" in client.recv(100)
        assert server.post("/caption", content=b"x").status_code == 503
        assert server.get("/health").json() == {"status": "ok", "caption": True, "ask": True}
    assert 422 in (server.post("/caption", content=b"x").status_code for _ in range(500))


def test_routes_are_documented(server):
    options = server.get("/openapi.json").json()["paths"]["/ask"]["post"]["parameters"]
    assert {"question", "choice", "beam"} <= {option["name"] for option in options}
    assert "POST /caption" in server.get("/docs").text


def test_non_loopback_host_requires_token_and_token_is_verified(cli, models, photo):
    assert "needs --token" in cli("serve", "--host", "0.0.0.0", status=2).err
    with run_server("-m", models[0], "--token", TOKEN) as client:
        for authorization, status in (("", 401), ("Bearer wrong", 401), (f"Bearer {TOKEN}", 200)):
            headers = {"Authorization": authorization, "Host": "lab.example.org"}
            assert (
                client.post("/caption", content=photo.read_bytes(), headers=headers).status_code
                == status
            )


def test_queued_requests_with_same_options_are_batched():
    class BlockingPredictor:
        def predict(self, queries, decoding, attention):
            batches.append([query.image for query in queries])
            started.set()
            released.wait()
            return [Prediction(image, []) for image in batches[-1]]

    worker, model, batches, started, released = (
        InferenceWorker(),
        BlockingPredictor(),
        [],
        Event(),
        Event(),
    )
    results = [worker.submit(model, Query("first"), DecodingConfig(), False)]
    started.wait()
    results += [
        worker.submit(model, Query(image), DecodingConfig(beam=beam), False)
        for image, beam in (("a", 3), ("b", 1), ("c", 3))
    ]
    released.set()
    assert [future.result().image for future in results] == ["first", "a", "b", "c"]
    assert batches == [["first"], ["a", "c"], ["b"]]
    worker.stop()


def test_page_is_keyboard_accessible_at_mobile_width(browser, server, trained, photo):
    page, errors = browser.new_page(viewport={"width": 360, "height": 700}), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on(
        "request",
        lambda request: (
            request.url.startswith((str(server.base_url), "blob:")) or errors.append(request.url)
        ),
    )
    page.goto(str(server.base_url))
    with page.expect_file_chooser() as chooser:
        for key in ("Tab", "Tab", "Enter"):
            page.keyboard.press(key)
    name = '<img src=x onerror="throw 1">.png'
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": photo.read_bytes()})
    expect(page.locator(".caption")).to_have_text(trained.scenes[0].caption)
    expect(page.locator("li")).to_have_count(2)
    assert page.locator(".name").text_content() == name
    page.keyboard.press("Tab")
    assert page.locator("canvas").is_visible()
    page.get_by_placeholder("Ask about").fill("what colour")
    page.keyboard.press("Enter")
    expect(page.locator(".answers .caption")).to_have_text(trained.scenes[0].caption.split()[1])
    page.evaluate(
        """() => {
          const clipboardData = new DataTransfer();
          clipboardData.items.add(new File(["no image"], "a.png"));
          document.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
        }"""
    )
    expect(page.locator(".note").first).to_contain_text("not an image")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360 and not errors
