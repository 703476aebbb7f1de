"""End-to-end tests of cases: multiple views, feature bags, slides and DICOM."""

import csv
import json
import random

import numpy as np
import pytest
from medical import PATIENT_NAME, PINK, PURPLE, write_dicom, write_slide
from PIL import Image
from scenes import COLORS, ENCODER, write_table

import capcli
from capcli.config.model import DECODERS
from capcli.dataset.dataset_file import Dataset
from capcli.features.encoders.network import GridNetwork
from capcli.models.cases import MAX_BATCH_LOCATIONS, split_by_memory_budget
from capcli.models.model_file import ModelHeader

SMALL_ENCODER_FLAGS = ("--encoder", ENCODER, "--image-size", 64)
DIAGNOSES = ("benign", "malignant", "inflamed")


def save_bags(directory, count=120, text="The tissue is {}."):
    """Write feature bags whose first row encodes the diagnosis, and return their table."""
    rng, rows = np.random.default_rng(0), [("case", "features", "report")]
    for index in range(count):
        bag = rng.normal(size=(rng.integers(1, 12), 16))
        bag[0, index % 3] += 12
        np.save(directory / f"{index}.npy", bag)
        rows.append((f"S{index}", f"{index}.npy", text.format(DIAGNOSES[index % 3])))
    return write_table(directory / "slides.csv", rows)


def test_multi_view_model_describes_and_attends_to_views_in_order(cli, tmp_path):
    rng, rows = random.Random(0), [("id", "images", "report")]
    for index in range(400):
        colors = rng.choices(COLORS, k=rng.randint(1, 3))
        names = [f"{index}-{view_index}.png" for view_index in range(len(colors))]
        for name, color in zip(names, colors, strict=True):
            noise = Image.frombytes("L", (8, 8), rng.randbytes(64)).convert("RGB")
            Image.blend(Image.new("RGB", (8, 8), color), noise, 0.3).save(tmp_path / name)
        rows.append((index, ";".join(names), " then ".join(colors)))
    write_table(tmp_path / "cases.csv", rows)
    summary = cli("preprocess", "custom", "cases.csv", *SMALL_ENCODER_FLAGS, "--json").json()
    assert sum(summary["cases"].values()) == 400 < summary["encoded"]
    cli("train", "--width", 64, "--epochs", 25)
    result = cli("evaluate", "--report", "report.html", "--json").json()
    assert result["scores"]["ROUGE-L"] > 90 and result["blind"]["beaten"]

    cli("caption", "cases.csv", "--output", "out.csv")
    output_rows = list(csv.reader((tmp_path / "out.csv").open()))[1:]
    assert [row[0] for row in output_rows] == [str(index) for index in range(400)]
    _, files, text = next(
        row for row in rows[1:] if len(set(row[2].split(" then "))) == row[2].count("then") + 1 == 2
    )
    views = files.split(";")
    assert cli("caption", "--case", *views, "--attention", "maps").out == f"{text}\n"
    assert cli("caption", "--case", *views[::-1]).out.split() == text.split()[::-1]
    assert len(list((tmp_path / "maps").iterdir())) == 1
    (prediction,) = capcli.Captioner.load().stream([views], attention=True)
    view_weights = np.array([view.sum((1, 2)) for view in prediction.best.attention.views])
    assert view_weights[:, [0, 2]].argmax(0).tolist() == [0, 1]


@pytest.mark.parametrize("decoder", DECODERS)
def test_decoder_learns_from_bags_without_encoder(cli, tmp_path, monkeypatch, decoder):
    monkeypatch.delattr(GridNetwork, "__init__")
    cli("preprocess", "custom", save_bags(tmp_path))
    cli("train", "--decoder", decoder, "--width", 32, "--epochs", 25, "--lr", 0.01)
    assert cli("evaluate", "--json").json()["scores"]["ROUGE-L"] > 90
    single_result = json.loads(cli("caption", "4.npy", "--json").out)
    batch_result = json.loads(cli("caption", "slides.csv", "--json").out.splitlines()[4])
    assert batch_result["log_prob"] == pytest.approx(single_result["log_prob"], abs=0.02)


def test_bag_model_rejects_images_and_bags_of_different_width(cli, tmp_path):
    table = save_bags(tmp_path, 30)
    np.save(tmp_path / "7.npy", np.ones((3, 9)))
    (skipped,) = cli("preprocess", "custom", table, "--json").json()["skipped"]
    assert skipped["path"].endswith("7.npy") and "9 features per row" in skipped["reason"]
    cli("train", "--width", 8, "--epochs", 1)
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    result = cli("caption", "7.npy", "a.png", "8.npy", status=1)
    assert "7.npy: has 9" in result.err and "a.png: not a feature file" in result.err
    assert result.out.startswith("8.npy\t")
    assert "does not apply" in cli("preprocess", "custom", table, "--grid", 2, status=2).err


def test_report_model_stores_decoding_defaults_and_blind_tie_is_reported(cli, tmp_path):
    text = "Sections show tissue with glands of several sizes. Nuclei are round. "
    text += "No necrosis is seen, and the margins are free of tumour in all planes."
    cli("preprocess", "custom", save_bags(tmp_path, 60, text))
    model = cli("train", "--width", 32, "--epochs", 8, "--json").json()["model"]
    search_defaults = ModelHeader.read(tmp_path / model).search
    result = cli("evaluate", "--json")
    assert f"no-repeat-ngram:{search_defaults.no_repeat_ngram}" in result.json()["signature"]
    assert result.json()["blind"]["text"] == text and "does not beat the blind" in result.err
    assert result.json()["diversity"]["reference_length"] == len(text.split())
    assert "no-repeat-ngram:0" in cli("evaluate", "--no-repeat-ngram", 0).out


def test_ngram_blocking_allows_repetition_present_in_training(cli, tmp_path):
    sentence = "sections show tissue with glands of several sizes and no necrosis in any plane."
    text = f"Left: {sentence} Right: {sentence}"
    cli("preprocess", "custom", save_bags(tmp_path, 60, text))
    cli("train", "--width", 64, "--epochs", 20)
    assert cli("caption", "8.npy").out.strip() == text


def test_slides_are_encoded_as_bags_and_get_heat_map(cli, tmp_path):
    rows = [("slide_id", "report", "split")]
    for index in range(4):
        box = (256 * index, 0, 256 * index + 256, 256 + 128 * index)
        write_slide(tmp_path / f"S{index}.svs", {box: (PINK, PURPLE)[index % 2]}, (1024, 768))
        rows.append((f"S{index}", DIAGNOSES[index % 2], ("train", "train", "val", "test")[index]))
    cli("preprocess", "custom", write_table(tmp_path / "slides.csv", rows), *SMALL_ENCODER_FLAGS)
    cli("train", "--width", 8, "--epochs", 1)
    cli("evaluate", "--report", "report.html")
    assert 'data-kind="heat"' in (tmp_path / "report.html").read_text()
    (prediction,) = capcli.Captioner.load().stream(["S1.svs"], attention=True)
    (layout,) = prediction.best.attention.layouts
    assert layout.box == (256, 0, 512, 384) and layout.cells.shape == (3, 2)
    cli("caption", "S1.svs", "--attention", "maps")
    assert (tmp_path / "maps/S1.attention.png").is_file()


def test_dicom_headers_are_not_written_and_cases_with_common_view_share_split(cli, tmp_path):
    rng, rows = np.random.default_rng(0), [("images", "report")]
    for index in range(30):
        write_dicom(tmp_path / f"{index}.dcm", rng.integers(0, 900, (16, 16)))
        rows.append((f"{index}.dcm;{index // 3 * 3}.dcm", "No fracture."))
    summary = cli(
        "preprocess",
        "custom",
        write_table(tmp_path / "cases.csv", rows),
        *SMALL_ENCODER_FLAGS,
        "--json",
    )
    assert summary.json()["encoded"] == 30
    records = Dataset.load(tmp_path / "capcli-work/datasets/custom/dataset.jsonl").records
    assert len({(record.views[1].key, record.split) for record in records}) == 10
    cli("train", "--width", 8, "--epochs", 1)
    cli("evaluate", "--report", "report.html")
    output_paths = [
        path for path in tmp_path.rglob("*.*") if path.is_file() and path.suffix != ".dcm"
    ]
    assert not any(PATIENT_NAME.encode() in path.read_bytes() for path in output_paths)


def test_answer_depends_on_view_order_of_case(cli, tmp_path):
    save_bags(tmp_path)
    rows = [
        (f"{i}.npy;{(i + 1) % 120 if i % 2 == 0 else i - 1}.npy", "what is first", DIAGNOSES[i % 3])
        for i in range(120)
    ]
    cli(
        "preprocess",
        "vqa",
        write_table(tmp_path / "q.csv", [("features", "question", "answer"), *rows]),
    )
    cli("train", "--width", 32, "--epochs", 40, "--lr", 0.01, "--batch-size", 16)
    assert cli("ask", "0.npy", "what is first", "--view", "1.npy").out == "benign\n"
    assert cli("ask", "1.npy", "what is first", "--view", "0.npy").out == "malignant\n"


def test_batches_respect_row_budget():
    rows = np.random.default_rng(0).integers(1, 1025, 300).tolist()
    batches = [rows[batch] for batch in split_by_memory_budget(rows)]
    assert [count for batch in batches for count in batch] == rows
    assert all(len(batch) * max(batch) <= MAX_BATCH_LOCATIONS for batch in batches)
    assert len(split_by_memory_budget([1024] * 8, [1000] * 8)) == 4
