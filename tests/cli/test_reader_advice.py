"""The flag or edit that a reader error advises works, on each command that reads tables."""

import io
import json
import re
import shlex
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from containers import build_workbook
from fake_predictor import install_fake_predictor
from sources import write_files

INDICES = range(6)
NAMES = [f"x{index}.npy" for index in INDICES]
TEXTS = [f"a dog number {index} runs on the grass" for index in INDICES]


def format_table(header, row_format, names=NAMES):
    rows = [
        row_format.format(name=name, text=text, index=index, pair=index // 2)
        for index, (name, text) in enumerate(zip(names, TEXTS, strict=True))
    ]
    return "\n".join(filter(None, [header, *rows])) + "\n"


def format_coco(field):
    images = [{"id": index, "file_name": name} for index, name in enumerate(NAMES)]
    annotations = [{"image_id": index, field: text} for index, text in enumerate(TEXTS)]
    return json.dumps({"images": images, "annotations": annotations})


CAPTIONS = format_table("image,caption", "{name},{text}")
QUESTIONS = format_table("image,question,answer", "{name},name it,dog")
ANSWERS = format_table("image,question,prediction", "{name},name it,dog")
SHEET = [["image", "caption"], *map(list, zip(NAMES, TEXTS, strict=True))]
STEMS = [Path(name).stem for name in NAMES]

COMMANDS = {
    "custom": "preprocess custom table.csv",
    "karpathy": "preprocess karpathy table.csv",
    "vqa": "preprocess vqa table.csv",
    "caption": "caption table.csv",
    "references": "evaluate --predictions captions.csv --references table.csv",
    "predictions": "evaluate --predictions table.csv --references captions.csv",
    "against": "evaluate --predictions captions.csv --references truth.csv --against table.csv",
    "questions": "evaluate --predictions answers.csv --references table.csv",
    "answers": "evaluate --predictions table.csv --references questions.csv",
}
SCORING_COMMANDS = "references predictions against"
ALL_CAPTION_COMMANDS = f"custom karpathy caption {SCORING_COMMANDS}"


class Fault(NamedTuple):
    """A table that `commands` reject, and the values that a user would pass to advised flags."""

    table: str | bytes
    message: str
    commands: str
    flag_values: dict[str, str]
    edit: str = "Rename|Remove|Keep one|save it|dd a (first )?line|Fill it|Give each|Make the ids"
    corrected: str = CAPTIONS


FAULTS = {
    "unknown columns": Fault(
        format_table("thing,finding", "{name},{text}", STEMS),
        "no image column",
        ALL_CAPTION_COMMANDS,
        {"--image-column": "thing", "--caption-column": "finding"},
    ),
    "unknown image field": Fault(
        format_table("thing,caption", "{name},{text}", STEMS),
        "no image column",
        ALL_CAPTION_COMMANDS,
        {"--image-column": "thing"},
    ),
    "unknown text column": Fault(
        format_table("image,finding", "{name},{text}"),
        "'finding' contains text",
        f"custom karpathy {SCORING_COMMANDS}",
        {},
    ),
    "two text columns": Fault(
        format_table("image,report,description", "{name},{text},other"),
        "could be in report, description",
        f"custom karpathy {SCORING_COMMANDS}",
        {"--caption-column": "report", "--prediction-column": "report"},
    ),
    "two image columns": Fault(
        format_table("image,filename,caption", "{name},other.jpg,{text}"),
        "could be in",
        ALL_CAPTION_COMMANDS,
        {"--image-column": "image"},
    ),
    "repeated id column": Fault(
        format_table("id,id,image,caption", "{index},{index},{name},{text}"),
        "Remove all but one",
        ALL_CAPTION_COMMANDS,
        {},
    ),
    "two split columns": Fault(
        format_table("image,caption,set,partition", "{name},{text},train,train"),
        "could be in set, partition",
        ALL_CAPTION_COMMANDS,
        {"--split-column": "set"},
    ),
    "no caption column": Fault(
        format_table("image,word", "{name},dog"),
        "no captions",
        "custom karpathy references",
        {"--caption-column": "word"},
        edit="capcli caption",
    ),
    "unknown COCO field": Fault(
        format_coco("summary").replace("a dog number", "dog").replace(" runs on the grass", ""),
        "field among",
        f"custom karpathy {SCORING_COMMANDS}",
        {"--caption-column": "summary", "--prediction-column": "summary"},
    ),
    "two sheets": Fault(
        build_workbook("xlsx", {"Round 1": SHEET, "Round 2": SHEET}),
        "tables in the sheets",
        ALL_CAPTION_COMMANDS,
        {},
    ),
    "undetected encoding": Fault(
        CAPTIONS.encode("utf-16-le"),
        "cannot be decoded",
        ALL_CAPTION_COMMANDS,
        {"--encoding": "utf-16-le"},
    ),
    "no header": Fault(
        format_table("", "seen,{text},{name}"), "more cells", ALL_CAPTION_COMMANDS, {}
    ),
    "blank patient": Fault(
        format_table("image,caption,patient", "{name},{text},P{pair}").replace(",P2", ","),
        "patient is empty",
        "custom karpathy",
        {"--group-by": "none"},
    ),
    "image of two patients": Fault(
        format_table("image,caption,patient", "{name},{text},P{pair}") + "x0.npy,a pet,P9\n",
        "is in group",
        "custom karpathy",
        {"--group-by": "none"},
    ),
    "case with two texts": Fault(
        format_table("image,caption,study", "{name},text {pair},S{pair}").replace(
            "x5.npy,text", "x5.npy,other"
        ),
        "differ",
        "custom karpathy caption references",
        {"--case-column": "none"},
    ),
    "repeated id": Fault(
        format_table("id,image,caption", "{pair},{name},{text}"),
        "is assigned to both",
        "custom karpathy",
        {"--id-column": "image"},
    ),
    "unknown question columns": Fault(
        format_table("thing,asked,said", "{name},name it,dog", STEMS),
        "no image column",
        "vqa",
        {"--image-column": "thing", "--question-column": "asked", "--answer-column": "said"},
    ),
    "unknown question column": Fault(
        format_table("image,asked,answer", "{name},name it,dog"),
        "no question column",
        "vqa questions",
        {"--question-column": "asked"},
    ),
    "unknown answer column": Fault(
        format_table("image,question,said", "{name},name it,dog"),
        "no reference answers",
        "questions",
        {"--answer-column": "said"},
    ),
    "two answer columns": Fault(
        format_table("image,question,answer,gold", "{name},name it,dog,cat"),
        "could be in answer, gold",
        "vqa questions",
        {"--answer-column": "answer"},
    ),
    "two prediction columns": Fault(
        format_table("image,question,pred,output", "{name},name it,dog,cat"),
        "could be in pred, output",
        "answers",
        {"--prediction-column": "pred"},
    ),
    "repeated question id": Fault(
        format_table("id,image,question,answer", "{pair},{name},name it,dog"),
        "is also at",
        "vqa questions",
        {"--id-column": "image"},
    ),
    "questions with no header": Fault(
        format_table("", "{name}|say what the picture number {index} shows|dog"),
        "has no header",
        "vqa",
        {},
        corrected=QUESTIONS,
    ),
}


def serialize_features(seed):
    buffer = io.BytesIO()
    np.save(buffer, np.random.default_rng(seed).random((3, 8), np.float32))
    return buffer.getvalue()


def get_advised_arguments(error, flag_values):
    """Return each flag in `error` with the user's value for it, or else the quoted value."""
    arguments = {}
    for flag, quoted in re.findall(r"(--[a-z-]+)( '.*?')?", error):
        if flag in flag_values or quoted:
            arguments[flag] = flag_values.get(flag) or shlex.split(quoted)[0]
    return [word for pair in arguments.items() for word in pair]


@pytest.fixture
def files(cli, tmp_path, monkeypatch):
    install_fake_predictor(monkeypatch)
    tables = {"captions.csv": CAPTIONS, "truth.csv": CAPTIONS}
    tables |= {"questions.csv": QUESTIONS, "answers.csv": ANSWERS}
    write_files(tmp_path, tables | {name: serialize_features(i) for i, name in enumerate(NAMES)})


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("name", "command"),
    [(name, command) for name, fault in FAULTS.items() for command in fault.commands.split()],
)
def test_following_the_advice_of_a_reader_error_succeeds(cli, tmp_path, name, command):
    fault, arguments = FAULTS[name], COMMANDS[command].split()
    write_files(tmp_path, {"table.csv": fault.table})
    error = " ".join(cli(*arguments, status=1).err.partition("Error: ")[2].split())
    assert fault.message in error
    if not (advised := get_advised_arguments(error, fault.flag_values)):
        assert re.search(fault.edit, error) and "--" not in error
        write_files(tmp_path, {"table.csv": fault.corrected})
    cli(*arguments, *advised)


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize("command", ["custom", "caption"])
def test_images_option_resolves_an_ambiguous_name(cli, tmp_path, command):
    for name in NAMES:
        contents = (tmp_path / name).read_bytes()
        write_files(tmp_path, {f"a/{name}": contents, f"b/{name}": contents, "table.csv": CAPTIONS})
        (tmp_path / name).unlink()
    assert "--images" in cli(*COMMANDS[command].split(), status=1).err
    cli(*COMMANDS[command].split(), "--images", "a")


@pytest.mark.usefixtures("files")
def test_questions_are_scored_although_their_images_are_urls(cli, tmp_path):
    table = "question_id,image,question,answer\n1,https://example.org/a.jpg,name it,dog\n"
    write_files(tmp_path, {"table.csv": table, "answers.csv": "question_id,answer\n1,dog\n"})
    assert cli(*COMMANDS["questions"].split(), "--json").json()["scores"] == {"accuracy": 100}
