"""Attention figures and overlays for edge-case inputs."""

import base64
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from capcli.dataset.records import ImageBytes, View
from capcli.errors import ImageError
from capcli.media import images
from capcli.media.attention import NO_TILE, Attention, Layout
from capcli.media.bags import Features
from capcli.report.attention import render_attention_figure
from capcli.report.overlay import build_overlay


def make_attention(view_count=1, hard=False):
    layouts = [Layout.from_grid(7, 49 * index) for index in range(view_count)]
    weights = np.random.default_rng(0).random((2, 49 * view_count))
    return Attention(["an", "elephant"], weights, layouts, hard)


@pytest.mark.parametrize("size", [(3000, 1), (1, 3000), (1, 1), (60_000, 2)])
@pytest.mark.parametrize(("view_count", "hard"), [(1, False), (1, True), (5, False)])
@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_extreme_aspect_ratio_renders_at_visible_size(tmp_path, size, view_count, hard, suffix):
    Image.effect_noise(size, 60).save(path := tmp_path / f"a.{suffix}")
    views, attention = [path] * view_count, make_attention(view_count, hard)
    figure, _ = render_attention_figure(views, attention)
    assert max(Image.open(io.BytesIO(figure)).size) < 2000
    picture = build_overlay(views, "an elephant", attention, 280)["picture"]
    assert min(Image.open(io.BytesIO(base64.b64decode(picture))).size) >= 20


def test_overlay_rejects_modified_image(tmp_path):
    Image.new("RGB", (8, 8), "red").save(path := tmp_path / "a.png")
    views = [View(path, images.compute_content_key(path.read_bytes()))]
    assert build_overlay(views, "", None, 64)["picture"]
    Image.new("RGB", (8, 8), "blue").save(path)
    with pytest.raises(ImageError, match="has changed"):
        build_overlay(views, "", None, 64)


def test_bag_without_coordinates_renders_one_stripe_per_row(tmp_path):
    row_count, path = 500, tmp_path / "a.npy"
    layout = Layout.from_bag(Features(np.zeros((row_count, 4))))
    attention = Attention(["tumor"], np.eye(row_count)[[123]], [layout], hard=False)
    assert attention.views[0].shape == (1, 1, row_count)
    canvas = build_overlay([path], "tumor", attention, 280)["canvas"]
    cells = np.frombuffer(base64.b64decode(canvas["cells"]), "<i2").reshape(-1, canvas["columns"])
    assert cells.tolist() == [list(range(row_count))] * 2 + [[NO_TILE] * row_count]
    figure = np.asarray(
        Image.open(io.BytesIO(render_attention_figure([path], attention)[0]))
    ).astype(int)
    rows, columns = np.nonzero(figure[..., 0] - figure[..., 1] > 100)
    assert len(set(columns)) == 1 and len(set(rows)) > 50


def test_large_images_are_decoded_serially(monkeypatch):
    def convert_exclusively(image, version):
        assert lock.acquire(blocking=False)
        time.sleep(0.01)
        lock.release()
        return to_rgb(image, version)

    lock, to_rgb = threading.Lock(), images.to_rgb
    monkeypatch.setattr(images, "_MAX_CONCURRENT_PIXELS", 100)
    monkeypatch.setattr(images, "to_rgb", convert_exclusively)
    Image.effect_noise((200, 100), 60).convert("RGB").save(buffer := io.BytesIO(), "PNG")
    file = ImageBytes(buffer.getvalue(), "a.png")
    with ThreadPoolExecutor(8) as pool:
        decoded = list(pool.map(lambda _: images.decode_image(file.data, file.name, 16), range(8)))
    assert {image.size for image in decoded} == {(32, 16)}
