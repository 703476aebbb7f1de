import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from scenes import render_scenes

from capcli import CapcliError, Captioner
from capcli.media.attention import Attention, Layout
from capcli.report.attention import render_attention_figure

FAST_TRAINING_FLAGS = "--width", 16, "--epochs", 1


@pytest.fixture
def unseen_scenes(tmp_path):
    return render_scenes(tmp_path / "new", 8, seed=5)


def test_standalone_model_file_gives_same_caption(cli, trained, tmp_path):
    image, scene = trained.images / trained.scenes[0].name, trained.scenes[0]
    workspace_result = cli("caption", image, "--workspace", trained.workspace, "--json")
    assert "most recent model, soft" in workspace_result.err
    shutil.copy(trained.result.model, tmp_path)
    assert cli("caption", image, "--model", "model.safetensors").out == f"{scene.caption}\n"
    standalone_result = cli("caption", image, "--model", "model.safetensors", "--json").json()
    assert standalone_result == workspace_result.json() | {
        "log_prob": pytest.approx(workspace_result.json()["log_prob"], abs=0.05)
    }
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


def test_captioner_accepts_paths_and_images_and_raises_for_missing_file(
    trained, unseen_scenes, tmp_path
):
    captioner, paths = (
        Captioner.load(trained.result.model),
        [tmp_path / "new" / scene.name for scene in unseen_scenes],
    )
    assert captioner.caption([str(paths[0]), Image.open(paths[1])], beam=3) == [
        scene.caption for scene in unseen_scenes[:2]
    ]
    assert captioner.caption(paths[2]) == unseen_scenes[2].caption
    with pytest.raises(CapcliError, match="not found"):
        captioner.caption(["nothing.jpg"])


def test_unreadable_file_does_not_stop_other_captions(cli, workspace, unseen_scenes, tmp_path):
    (tmp_path / "new/bad\x1b[31m.jpg").write_bytes(b"junk")
    result = cli("caption", "new", "--output", "out.jsonl", status=1)
    assert [line.split("\t")[0] for line in result.out.splitlines()] == [
        f"new/{scene.name}" for scene in unseen_scenes
    ]
    assert "bad\\x1b[31m.jpg" in result.err and "\x1b" not in result.err
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [row["image_id"] for row in rows] == [scene.name for scene in unseen_scenes]


def test_count_gives_distinct_captions_and_seeded_samples_are_reproducible(cli, trained, workspace):
    image = trained.images / trained.scenes[0].name
    lines = [
        json.loads(line) for line in cli("caption", image, "--count", 4, "--json").out.splitlines()
    ]
    assert len({line["caption"] for line in lines}) == 4
    assert lines[0]["log_prob"] == max(line["log_prob"] for line in lines)
    samples = [
        cli("caption", image, "--sample", "--temperature", 3, "--count", 9, "--seed", seed).out
        for seed in (1, 1, 2)
    ]
    assert samples[0] == samples[1] != samples[2]


def test_ensemble_mixes_decoders_and_encoders_but_requires_one_vocabulary(
    cli, trained, workspace, unseen_scenes
):
    cli(
        "train",
        "--name",
        "other",
        "--decoder",
        "show-and-tell",
        "--image-size",
        64,
        *FAST_TRAINING_FLAGS,
    )
    image = f"new/{unseen_scenes[0].name}"
    assert cli("caption", image, "-m", "other", "-m", "soft").out == f"{unseen_scenes[0].caption}\n"
    assert "no attention" in cli("caption", image, "--attention", "maps", status=2).err
    source = trained.images / "captions.csv"
    cli("preprocess", "custom", source, "--encoder", "resnet18.a1_in1k", "--tokenizer", "subword")
    cli("train", "--name", "pieces", *FAST_TRAINING_FLAGS)
    assert "one vocabulary" in cli("caption", image, "-m", "pieces", "-m", "soft", status=1).err


@pytest.mark.parametrize("corrupt", [lambda data: data[:-9], lambda data: data[:-9] + b"123456789"])
def test_corrupt_model_error_names_file(cli, trained, tmp_path, corrupt):
    (tmp_path / "m.safetensors").write_bytes(corrupt(trained.result.model.read_bytes()))
    assert (
        "m.safetensors is damaged" in cli("caption", "x.jpg", "-m", "m.safetensors", status=1).err
    )


def test_color_word_attends_to_quadrant_of_object(trained, tmp_path):
    scenes = render_scenes(tmp_path, 16, seed=6)
    results = Captioner.load(trained.result.model).stream(
        [tmp_path / scene.name for scene in scenes], attention=True
    )
    for scene, result in zip(scenes, results, strict=True):
        weights = result.captions[0].attention.views[0][1]  # the color word's map
        quadrant_weights = (
            weights[np.ix_([0, 1, 2, 4, 5, 6], [0, 1, 2, 4, 5, 6])].reshape(2, 3, 2, 3).sum((1, 3))
        )
        assert divmod(quadrant_weights.argmax(), 2) == (scene.bottom, scene.right)


@pytest.mark.parametrize("hard", [False, True])
def test_attention_figure_highlights_quadrant_and_keeps_aspect_ratio(hard, tmp_path):
    Image.new("RGB", (256, 128), "red").save(tmp_path / "a.png")
    top_right = Attention(["dog"], np.array([[0, 1.0, 0, 0]]), [Layout.from_grid(2)], hard)
    data, _ = render_attention_figure([tmp_path / "a.png"], top_right)
    figure = np.asarray(Image.open(io.BytesIO(data))).astype(int)
    rows, columns = np.nonzero(figure[..., 0] > figure[..., 2] + 20)
    panel = figure[rows.max() - 127 : rows.max() + 1, columns.max() - 255 : columns.max() + 1, 0]
    assert panel[20, -20] > 200 > 100 > max(panel[20, 20], panel[-20, 20], panel[-20, -20])


def test_attention_figure_of_long_caption_is_compact_and_ignores_markup(tmp_path):
    words = ["$\\frac$", "\U000f0001", *["word"] * 98]
    Image.new("RGB", (400, 300)).save(tmp_path / "a.png")
    attention = Attention(words, np.ones((100, 49)), [Layout.from_grid(7)], False)
    data, unrenderable_words = render_attention_figure([tmp_path / "a.png"], attention)
    assert max(Image.open(io.BytesIO(data)).size) < 2500
    assert unrenderable_words == ["\U000f0001"]


def test_images_with_same_name_get_distinct_attention_figures(
    cli, workspace, unseen_scenes, tmp_path
):
    shutil.copytree("new", "again")
    cli("caption", "new/5-0.png", "again/5-0.png", "--attention", "maps")
    assert len(list(tmp_path.glob("maps/*.png"))) == 2


def test_coco_file_names_get_integer_ids(cli, workspace, unseen_scenes, tmp_path):
    (tmp_path / "coco").mkdir()
    for name in ("000000000139.jpg", "COCO_val2014_000000000042.jpg", "notes.pdf"):
        shutil.copy(f"new/{unseen_scenes[0].name}", f"coco/{name}")
    assert "notes.pdf" in cli("caption", "coco", "--output", "results.json").err
    rows = json.loads((tmp_path / "results.json").read_bytes())
    assert [row["image_id"] for row in rows] == [139, 42]
