"""The HTML report, in headless Chromium."""

import pyarrow
import pytest
from pyarrow import parquet
from scenes import ENCODER

import capcli
from capcli.dataset.dataset_file import Dataset
from capcli.report.page import MAX_GALLERY_SIZE


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on(
        "request",
        lambda request: request.url.startswith(("file:", "data:")) or errors.append(request.url),
    )
    yield page
    assert not errors


def test_word_shows_attention_on_hover_and_keyboard_focus(page, trained, tmp_path):
    capcli.evaluate(workspace=trained.workspace, report=tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator(".curves").evaluate("image => image.naturalWidth") > 0
    scenes_by_name = {scene.name: scene for scene in trained.scenes}
    for card in page.locator("article").all()[-6:]:
        scene, canvas = scenes_by_name[card.locator(".name").text_content()], card.locator("canvas")
        assert card.locator(".caption").text_content() == scene.caption
        assert canvas.is_hidden()
        card.locator("[data-map]").nth(1).hover()
        assert canvas.is_visible()
        alpha = canvas.evaluate("c => [...c.getContext('2d').getImageData(0, 0, 7, 7).data]")[3::4]
        row, column = divmod(alpha.index(min(alpha)), 7)
        assert abs(row - 6 * scene.bottom) <= 3 and abs(column - 6 * scene.right) <= 3
    page.mouse.move(0, 0)
    page.locator("#order").focus()
    page.keyboard.press("Tab")
    assert page.locator("article canvas").first.is_visible()


def test_large_gallery_is_capped_sorted_searchable_and_escaped(page, tmp_path):
    markup = '</script><img src=x onerror="document.title=1"> {{ 7*7 }}'
    references = {f"<b>{i}": [f"picture number {i} of a dog"] for i in range(5000)}
    predictions = {key: texts[0][: 8 + len(key) * 3] for key, texts in references.items()} | {
        "<b>77": markup
    }
    capcli.score(predictions, references, report=tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    assert f"{MAX_GALLERY_SIZE} of the 5,000" in page.locator("body").text_content()
    scores = [float(text) for text in page.locator(".about > b").all_text_contents()]
    assert len(scores) == MAX_GALLERY_SIZE and scores == sorted(scores) and scores[0] < scores[-1]
    page.locator("#order").select_option(index=1)
    assert float(page.locator(".about > b").first.text_content()) == scores[-1]
    page.locator("#search").fill("ONERROR")
    assert page.locator("article:not([hidden]) .caption").all_text_contents() == [markup]
    assert page.locator("article:not([hidden]) .name").text_content() == "<b>77"


def test_thumbnails_of_a_reordered_parquet_file_are_omitted(cli, trained, workspace, tmp_path):
    dataset = Dataset.load(workspace / "datasets/scenes/dataset.jsonl")
    rows = [
        {
            "image": {"bytes": record.image.read_bytes()},
            "caption": record.captions[0],
            "split": "test",
        }
        for record in dataset.get_split("test")[:4]
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "data.parquet")
    cli("preprocess", "custom", "data.parquet", "--encoder", ENCODER)
    command = "evaluate", "custom", "-m", "soft", "--report", "report.html"
    cli(*command)
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") == 4

    reordered = [rows[0], rows[2], rows[1], rows[3]]
    parquet.write_table(pyarrow.Table.from_pylist(reordered), tmp_path / "data.parquet")
    assert "2 thumbnails are omitted" in cli(*command).err
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") == 2
