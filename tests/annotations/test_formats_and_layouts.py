"""Every annotation format and layout gives the same records as a plain table."""

import gzip
import io
import json
import os
import random
import re
import shlex
import subprocess
import sys
import tarfile

import numpy as np
import openpyxl
import pyarrow
import pytest
from containers import build_parquet_file, build_tar_file, build_workbook, replace_member
from pyarrow import parquet
from recording_reporter import RecordingReporter
from sources import read_files, write_files

import capcli
from capcli.annotations.source import Source
from capcli.annotations.validation import check_unique_ids
from capcli.errors import CapcliError, ImageError
from capcli.media import archive
from capcli.media.images import read_image_bytes
from capcli.outputs.overwrite_guard import Outputs
from capcli.outputs.results_file import write_results

TEXTS = {
    "7.jpg": ["A café, with a red door.", "A door in a wall."],
    "8.jpg": ["Two dogs and a cat."],
}
ROWS = [(name, text) for name, texts in TEXTS.items() for text in texts]
IMAGES = {name: name * 3 for name in TEXTS}
EXPECTED_CONTENTS = [(IMAGES[name].encode(), tuple(texts)) for name, texts in TEXTS.items()]
SHEETS = {
    "Cover": [["Captions, second round"], ["Image", "The photo's number"]],
    "Data": [
        ["Our captions"],
        [],
        ["Image", "Caption"],
        [7, ROWS[0][1]],
        [None, ROWS[1][1]],
        [8, ROWS[2][1]],
    ],
}


def build_hub_image(name):
    return {"bytes": IMAGES[name].encode(), "path": name}


def format_lines(row_format):
    return "".join(row_format.format(name, text, id=name[0]) + "\n" for name, text in ROWS)


def format_json(build_entry):
    return json.dumps([build_entry(*row) for row in ROWS])


def build_llava_chat(*turns):
    return [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(turns)]


def build_label_studio_task(image, text, **overrides):
    result = [{"type": "textarea", "from_name": "t", "value": {"text": [text]}}]
    cancelled = {"was_cancelled": True, "result": result}
    return {"id": 1, "data": image, "annotations": [{"result": result}, cancelled]} | overrides


SHARD_MEMBERS = {
    n: content
    for name in TEXTS
    for n, content in (
        (name, IMAGES[name]),
        (
            f"{name[0]}.json",
            json.dumps({"caption": TEXTS[name], "url": "https://example.org/a.jpg"}),
        ),
    )
}
FORMATS = {
    "xlsx": build_workbook("xlsx", SHEETS, [(3, 0, 2)]),
    "ods": build_workbook("ods", SHEETS, [(3, 0, 2)]),
    "a sheet with no header": build_workbook("xlsx", {"a": ROWS}),
    "a title and no header": "Our captions\t\n\n" + format_lines("{}\t{}"),
    "parquet of names": build_parquet_file([{"image": n, "caption": t} for n, t in ROWS]),
    "Hugging Face parquet": build_parquet_file(
        [{"image": build_hub_image(n), "captions": t, "embedding": [0.5]} for n, t in TEXTS.items()]
    ),
    "parquet with one row per caption": build_parquet_file(
        [{"jpg": IMAGES[n].encode(), "filename": n, "text": t} for n, t in ROWS], row_group_size=1
    ),
    "parquet of chats": build_parquet_file(
        [
            {"images": [build_hub_image(n)], "texts": [{"user": "Describe.", "assistant": t}]}
            for n, t in ROWS
        ]
    ),
    "tar": build_tar_file(SHARD_MEMBERS),
    "tar.gz": build_tar_file(SHARD_MEMBERS, "w:gz"),
    "text tab name": format_lines("{1}\t{0}"),
    "a sheet with the caption first": build_workbook("xlsx", {"a": [row[::-1] for row in ROWS]}),
    "name space text": format_lines("{} {}"),
    "id tab text": format_lines("{id}\t {1}"),
    "id space text": format_lines("{id} {1}"),
    "id semicolon text": format_lines("{id};{1}"),
    "language tag": format_lines("{}#en#0 {}"),
    "numbered": format_lines("{}\t0\t{}"),
    "wrapped in a word": format_lines("{}#0\t{}").replace("dogs", "do\ngs"),
    "wrapped between words": format_lines("{}#0\t{}").replace("red door", "red\ndoor"),
    "llava": format_json(
        lambda n, t: {"image": n, "conversations": build_llava_chat("<image>\nDescribe it.", t)}
    ),
    "openai's chats": format_json(
        lambda n, t: {
            "messages": [
                {"role": "system", "content": "Be brief."},
                {
                    "role": "user",
                    "content": [
                        {"type": "image_url", "image_url": {"url": n}},
                        {"type": "text", "text": "Describe."},
                    ],
                },
                {"role": "assistant", "content": t},
            ]
        }
    ),
    "label studio": format_json(
        lambda n, t: build_label_studio_task({"captioning": f"/data/upload/1/0a1b2c3d-{n}"}, t)
    ),
    "label studio's local files": format_json(
        lambda n, t: build_label_studio_task({"image": f"/data/local-files/?d=my%20set/{n}"}, t)
    ),
    "label studio's csv": "annotator,caption,captioning\n"
    + format_lines('1,"{1}",/data/upload/1/0a1b2c3d-{0}'),
    "a subset that is a topic": "image,caption,subset\n" + format_lines('{},"{}",animals'),
}


def read_contents(records):
    return [(read_image_bytes(record.image), record.captions) for record in records]


@pytest.mark.parametrize("format_name", FORMATS)
def test_each_format_gives_expected_records_and_scores(tmp_path, format_name):
    records = read_files(tmp_path, {"data": FORMATS[format_name]} | IMAGES, ())
    assert read_contents(records) == EXPECTED_CONTENTS and {record.split for record in records} == {
        None
    }
    assert [str(record.id)[0] for record in records] == ["7", "8"]
    result = capcli.score({r.id: r.captions[0] for r in records}, tmp_path / "data")
    assert result.scores["ROUGE-L"] == pytest.approx(100)


def format_split_row(split, image="{}/1.jpg"):
    return json.dumps({"image": image.format(split), "caption": split})


SPLITS = ("train", "val", "test")
SPLIT_LAYOUTS = {
    "files": {f"{s}.jsonl": format_split_row(s, "./{}/1.jpg") for s in SPLITS},
    "bare names": {f"annotations/captions_{s}.json": format_split_row(s, "1.jpg") for s in SPLITS},
    "folders": {f"{s}/labels.json": format_split_row(s, "1.jpg") for s in SPLITS},
    "deep metadata": {
        f"data/{s}/metadata.csv": f"file_name,text\n../../{s}/1.jpg,{s}" for s in SPLITS
    },
    "lists": {"a.json": json.dumps({s: [json.loads(format_split_row(s))] for s in SPLITS})},
    "sheets": {
        "a.xlsx": build_workbook(
            "xlsx", {s.title(): [["image", "text"], ["1.jpg", s]] for s in SPLITS}
        )
    },
    "hub": {
        f"data/{s}-00000-of-00001.parquet": build_parquet_file(
            [{"image": {"bytes": s.encode(), "path": None}, "text": s}]
        )
        for s in SPLITS
    }
    | {"dataset_infos.json": "{}"},
    "shards": {f"{s}/00000.tar": build_tar_file({"1.jpg": s, "1.txt": s}) for s in SPLITS}
    | {"train/00000_stats.json": "{}"},
}


@pytest.mark.parametrize("layout", SPLIT_LAYOUTS)
def test_splits_are_inferred_from_names(tmp_path, layout):
    records = read_files(
        tmp_path, SPLIT_LAYOUTS[layout] | {f"{s}/1.jpg": s for s in SPLITS}, (), path=""
    )
    assert {
        r.split: content for r, content in zip(records, read_contents(records), strict=True)
    } == {s: (s.encode(), (s,)) for s in SPLITS}


def test_only_train_shards_leave_splits_unassigned(tmp_path):
    shards = {
        f"train-0000{i}.parquet": build_parquet_file([{"image": build_hub_image(n), "text": t}])
        for i, (n, t) in enumerate(ROWS)
    }
    records = read_files(tmp_path, shards, (), path="")
    assert read_contents(records) == EXPECTED_CONTENTS and {record.split for record in records} == {
        None
    }


def test_questions_are_read_from_split_files_and_chats(tmp_path):
    def format_question(number, answer):
        return json.dumps(
            [{"qid": number, "image_name": "7.jpg", "question": "How many?"} | answer]
        )

    files = {
        "trainset.json": format_question(1, {"answer": 2}),
        "testset.json": format_question(2, {}),
    }
    records = read_files(
        tmp_path, files, IMAGES, "vqa", additional_paths=(tmp_path / "testset.json",)
    )
    assert [(r.id, r.split, r.captions) for r in records] == [(1, "train", ("2",)), (2, "test", ())]
    assert read_files(tmp_path, files, IMAGES, "vqa", path="") == records[::-1]
    chat = {
        "chat": json.dumps(
            [
                {
                    "id": "a",
                    "image": "7.jpg",
                    "conversations": build_llava_chat("Who?\n<image>", "A cat", "Where?", "Home"),
                }
            ]
        )
    }
    with pytest.raises(CapcliError, match="preprocess vqa"):
        read_files(tmp_path, chat, IMAGES)
    assert [(r.id, r.question, *r.captions) for r in read_files(tmp_path, chat, IMAGES, "vqa")] == [
        ("a-1", "Who?", "A cat"),
        ("a-2", "Where?", "Home"),
    ]


@pytest.mark.parametrize(
    "answers",
    [
        '[{"question_id": 2, "answer": "Red."}, {"question_id": 1, "answer": "3"}]',
        '{"1": "3", "2": "red"}',
        '{"question_id": 1, "prompt": "Count.", "text": "3"}\n{"question_id": 2, "text": "red"}',
        "image,question,answer,prediction\nb.jpg,Colour?,red,red\na.jpg,How many?,two,3\n",
    ],
)
def test_external_answers_are_scored_by_accuracy(cli, tmp_path, answers):
    write_files(
        tmp_path,
        {"a": answers, "q.csv": "image,question,answer\na.jpg,How many?,two\nb.jpg,Colour?,red\n"},
    )
    references = [] if "prediction" in answers else ["--references", "q.csv"]
    assert cli("evaluate", "--predictions", "a", *references, "--json").json()["scores"] == {
        "accuracy": 50
    }


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject non-UTF-8 file names")
@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv", "xlsx", "parquet"])
def test_non_utf_8_names_remain_distinct_through_scoring(tmp_path, suffix):
    stems = [os.fsdecode(name) for name in (b"caf\xe8", b"caf\xe9")]
    files = {f"in/{stem}.txt": f"number {i}" for i, stem in enumerate(stems)}
    records = read_files(tmp_path, files, [f"in/{stem}.jpg" for stem in stems], path="in")
    check_unique_ids(records, Source(path=tmp_path))
    write_results(Outputs(), tmp_path / f"out.{suffix}", [(r.id, *r.captions) for r in records])
    result = capcli.score(tmp_path / f"out.{suffix}", tmp_path / "in")
    assert result.images == 2 and result.scores["ROUGE-L"] == pytest.approx(100)


def test_workbook_and_parquet_results_preserve_strings(tmp_path):
    rows = [("007", "=1+1"), (2**60, "https://example.org"), (3, "-5")]
    for name in ("a.xlsx", "a.parquet"):
        write_results(Outputs(), tmp_path / name, rows)
    cells = list(openpyxl.load_workbook(tmp_path / "a.xlsx").active.iter_rows(min_row=2))
    assert [(a.value, b.value) for a, b in cells] == [rows[0], (str(2**60), rows[1][1]), rows[2]]
    assert {(b.data_type, b.hyperlink) for _, b in cells} == {("s", None)}
    assert parquet.read_table(tmp_path / "a.parquet")["caption"].to_pylist() == [b for _, b in rows]


@pytest.mark.parametrize(
    "data",
    [
        build_workbook(
            "xlsx",
            {"Round 1": [["image", "text"], *ROWS], "Round 2": [["image", "text"], ["8.jpg", "x"]]},
        ),
        "image,finding\n" + format_lines('{},"{}"'),
        build_parquet_file([{"image": n, "en": t} for n, t in ROWS]),
        build_workbook("ods", {"a": [["image", "what it shows"], *ROWS]}),
    ],
    ids=["two sheets", "csv", "parquet", "ods"],
)
def test_flag_suggested_by_error_succeeds(tmp_path, data):
    with pytest.raises(CapcliError) as error:
        read_files(tmp_path, {"data": data} | IMAGES, ())
    flag, value = shlex.split(re.search(r"--[a-z-]+ '.*?'", str(error.value))[0])
    assert (
        read_contents(
            read_files(tmp_path, {"data": data}, (), **{flag[2:].replace("-", "_"): value})
        )
        == EXPECTED_CONTENTS
    )


@pytest.mark.parametrize(
    ("row_format", "header"),
    [("seen\t{1}\t{0}", "remark\tcaption\timage"), ("{}\t{}\tseen", "image\tcaption\tremark")],
)
def test_header_suggested_by_error_succeeds(tmp_path, row_format, header):
    with pytest.raises(CapcliError, match=r"dd a (first )?line that names"):
        read_files(tmp_path, {"data": format_lines(row_format)} | IMAGES, ())
    assert (
        read_contents(read_files(tmp_path, {"data": f"{header}\n{format_lines(row_format)}"}, ()))
        == EXPECTED_CONTENTS
    )


def test_url_is_rejected_and_failed_downloads_are_reported(tmp_path):
    with pytest.raises(CapcliError, match=r"line 2: .* img2dataset"):
        read_files(tmp_path, {"a.tsv": "caption\turl\nA dog.\thttps://example.org/1\n"}, ())
    skipped, rows = [], [{"caption": "A dog.", "jpg": None}, {"caption": "A cat.", "jpg": b"cat"}]
    records = read_files(tmp_path, {"b": build_parquet_file(rows)}, (), skipped=skipped)
    assert read_contents(records) == [(b"cat", ("A cat.",))] and "row 1" in skipped[0].path


def test_wrapped_line_is_reported(tmp_path):
    read_files(
        tmp_path,
        {"a": FORMATS["wrapped in a word"]},
        IMAGES,
        reporter=(notes := RecordingReporter()),
    )
    assert "line 3 as 'Two dogs" in notes[0]


@pytest.mark.parametrize("container", ["parquet", "tar", "tar.gz"])
def test_embedded_images_support_random_access_without_extraction(tmp_path, monkeypatch, container):
    monkeypatch.setattr(archive, "_MAX_CACHE_BYTES", 500)
    monkeypatch.setattr(archive, "_BLOCK_BYTES", 700)
    generator = random.Random(0)
    images = {f"../../{i}.jpg": generator.randbytes(generator.randint(1, 900)) for i in range(40)}
    if container == "parquet":
        rows = [
            {"image": {"bytes": data, "path": name}, "text": name} for name, data in images.items()
        ]
        data = build_parquet_file(rows, row_group_size=7)
    else:
        data = build_tar_file(
            images | {f"{name[:-4]}.txt": name for name in images},
            "w" if container == "tar" else "w:gz",
        )
    records = read_files(tmp_path / "a/b", {"data": data}, ())
    for actual, (name,) in read_contents(generator.choices(records, k=100)):
        assert actual == images[name]
    assert [path.name for path in tmp_path.rglob("*")] == ["a", "b", "data"]
    (tmp_path / "a/b/data").unlink()
    with pytest.raises(ImageError):
        read_contents(records)


DECOMPRESSION_BOMBS = {
    "a row index over the limit": lambda: replace_member(
        FORMATS["xlsx"],
        "xl/worksheets/sheet3.xml",
        lambda xml: xml.replace(b'"B6"', b'"B99000000"'),
    ),
    "repeated cells": lambda: replace_member(
        FORMATS["ods"],
        "content.xml",
        lambda xml: xml.replace(
            b"<table:table-row>", b'<table:table-row table:number-rows-repeated="9000000">'
        ),
    ),
    "dictionary expansion": lambda: _build_repeated_parquet("x" * 10**7, 100_000),
    "empty rows": lambda: _build_repeated_parquet("", 13_000_000),
    "a huge member": lambda: gzip.compress(_build_member_header(2**33 - 1)),
}


def _build_repeated_parquet(text, count):
    column = pyarrow.DictionaryArray.from_arrays(np.zeros(count, np.int8), [text])
    parquet.write_table(
        pyarrow.table({"image": column, "text": column}), buffer := io.BytesIO(), store_schema=False
    )
    return buffer.getvalue()


def _build_member_header(size):
    member = tarfile.TarInfo("1.jpg")
    member.size = size
    return member.tobuf()


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's ulimit -d semantics")
@pytest.mark.parametrize("bomb", DECOMPRESSION_BOMBS)
def test_oversized_container_is_rejected_within_memory_limit(tmp_path, bomb):
    (tmp_path / "data").write_bytes(DECOMPRESSION_BOMBS[bomb]())
    command = (
        f"ulimit -d 4000000; exec {shlex.quote(sys.executable)} -m capcli preprocess custom data"
    )
    result = subprocess.run(["sh", "-c", command], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and "the limit for annotations" in result.stderr
