import csv
import io
import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recording_reporter import RecordingReporter
from sources import read_files

from capcli.annotations import path_resolver, read_records
from capcli.annotations.source import Source
from capcli.dataset.records import clean_text
from capcli.errors import CapcliError

EXPECTED = {
    "a.jpg": ('A café, with a "red" door.', "A door."),
    "b.jpg": ("Two dogs; one naïve cat.",),
}
ROWS = [(name, text) for name, texts in EXPECTED.items() for text in texts]


def format_csv(rows=ROWS, header=("image", "caption"), **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows([header, *rows] if header else rows)
    return buffer.getvalue()


def format_coco(names=EXPECTED, **extra):
    return json.dumps(
        {
            "images": [{"id": i, "file_name": name} for i, name in enumerate(names)],
            "annotations": [
                {"image_id": str(i), "caption": text, "id": 9} | extra
                for i, texts in enumerate(EXPECTED.values())
                for text in texts
            ],
        }
    )


def read_source(root, files, reader_name="custom", path=None, **options):
    return read_files(root, files, EXPECTED, reader_name, path, **options)


def get_captions(records):
    assert all(record.image.is_file() for record in records)
    return {record.image.name: record.captions for record in records}


FILE_VARIANTS = {
    "clean": format_csv(),
    "semicolons": format_csv(delimiter=";"),
    "tabs": format_csv(delimiter="\t"),
    "tabs without quoting": "image\tcaption\n" + "".join(f"{a}\t{b}\n" for a, b in ROWS),
    "no header": format_csv(header=None, delimiter="\t"),
    "old Mac lines": format_csv(lineterminator="\r"),
    "title": "Image list, March\n\nsep=;\n" + format_csv(delimiter=";"),
    "empty rows and columns": format_csv(
        [("", "", ""), *(("", *row, "") for row in ROWS), ()], ("", "image", "caption", "")
    ),
    "other names": format_csv(header=(" File Name ", "DESCRIPTION")),
    "concatenated files": format_csv(ROWS[:1]) + format_csv(ROWS[1:]),
    "numbered columns": format_csv(
        [(n, *t) for n, t in EXPECTED.items()], ("image", "caption_1", "caption_2")
    ),
    "row numbers as ids": format_csv(
        [(i, *row) for i, row in enumerate(ROWS)], ("id", "image", "caption")
    ),
    "lists from pandas": format_csv([(name, list(texts)) for name, texts in EXPECTED.items()]),
    "lists from Parquet": format_csv([(n, str(np.array(t, object))) for n, t in EXPECTED.items()]),
    "tuples": format_csv(EXPECTED.items()),
    "R vectors": format_csv([(n, f"c({json.dumps(t)[1:-1]})") for n, t in EXPECTED.items()]),
    "objects in a cell": format_csv(
        [(n, [{"raw": x, "id": 1} for x in t]) for n, t in EXPECTED.items()]
    ),
    "a list as JSON text": json.dumps(
        [{"image": n, "text": str(list(t))} for n, t in EXPECTED.items()]
    ),
    "JSON mapping of objects": json.dumps({n: {"captions": t} for n, t in EXPECTED.items()}),
    "upper-case files": format_csv([(name.upper(), text) for name, text in ROWS]),
    "Windows paths": format_csv([(f"C:\\photos\\{name}", text) for name, text in ROWS]),
    "no extensions": format_csv([(name[0], text) for name, text in ROWS], ("image_id", "text")),
    "decomposed": unicodedata.normalize("NFD", format_csv()),
    **{name: format_csv().encode(name) for name in ("utf-8-sig", "utf-16", "cp1252")},
    "JSON Lines": "\n\n".join(json.dumps({"file_name": a, "text": b}) for a, b in ROWS),
    "JSON list": json.dumps([{"image": a, "captions": b} for a, b in EXPECTED.items()], indent=2),
    "JSON mapping": json.dumps(EXPECTED).encode("utf-16"),
    "COCO": format_coco(),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variants_give_identical_records(tmp_path, variant):
    assert get_captions(read_source(tmp_path, {"data.txt": FILE_VARIANTS[variant]})) == EXPECTED


def encode_table(encoding, text, english_row_count):
    rows = [("a.jpg", "A dog runs on the grass.")] * english_row_count + [("b.jpg", text)]
    return {"data.csv": format_csv(rows).encode(encoding)}


@pytest.mark.parametrize("english_row_count", [0, 3, 9000])
@pytest.mark.parametrize(
    "text",
    [
        *("The dog’s toy", "A café", "5 µm at 30°", "“Stop” – £5…", "Die Größe der Tür"),
        *("Un chien court près d'une fenêtre à côté", "A informação está na praça"),
    ],
)
def test_cp1252_csv_is_decoded(tmp_path, text, english_row_count):
    assert get_captions(read_source(tmp_path, encode_table("cp1252", text, english_row_count)))[
        "b.jpg"
    ] == (text,)


CODE_PAGES = [
    ("cp1250", "Żółty pies biegnie po łące i szczeka"),
    ("cp1254", "Bir köpek çimenlerin üstünde koşuyor"),
    ("cp1253", "Ένας σκύλος τρέχει στο γρασίδι"),
    ("cp949", "개가 공원에서 뛴다"),
    ("gb18030", "一只狗在草地上奔跑。"),
    ("cp1251", "Собака бежит по траве"),
]


@pytest.mark.parametrize(("encoding", "text"), CODE_PAGES)
def test_legacy_code_page_is_detected(tmp_path, encoding, text):
    assert get_captions(read_source(tmp_path, encode_table(encoding, text, 0)))["b.jpg"] == (text,)


def test_icelandic_row_in_cp1252_is_read_and_the_encoding_is_reported(tmp_path):
    notes, text = RecordingReporter(), "Það er þoka við Þingvallavatn og hundurinn bíður"
    records = read_source(tmp_path, encode_table("cp1252", text, 3), reporter=notes)
    assert get_captions(records)["b.jpg"] == (text,)
    assert "as cp1252" in notes[0] and "Það" in notes[0]


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp949", "37℃"), ("cp932", "東京"), ("mac_roman", "A café’s door")]
)
def test_encoding_option_overrides_a_reported_detection(tmp_path, encoding, text):
    notes, files = RecordingReporter(), encode_table(encoding, text, 3)
    read_source(tmp_path, files, reporter=notes)
    assert "--encoding" in notes[0]
    assert get_captions(read_source(tmp_path, files, encoding=encoding))["b.jpg"] == (text,)


@pytest.mark.parametrize("encoding", ["cp949", "utf-8"])
def test_korean_headers_and_text_are_read(tmp_path, encoding):
    text = "위 점막에 만성 염증이 관찰됩니다. 악성 소견은 없습니다."
    files = {"data.csv": format_csv([("a.jpg", text)], ("파일명", "소견")).encode(encoding)}
    assert get_captions(read_source(tmp_path, files)) == {"a.jpg": (text,)}


@given(
    st.lists(
        st.text(st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from('",;\t\n|')),
        min_size=1,
    ),
    st.sampled_from(",;\t"),
)
def test_arbitrary_text_round_trips_through_csv_and_json(tmp_path_factory, texts, delimiter):
    root, rows = tmp_path_factory.mktemp("any"), [("a.jpg", f"x{text}") for text in texts]
    lines = "\n".join(json.dumps({"image": a, "caption": b}, ensure_ascii=False) for a, b in rows)
    for contents in (format_csv(rows, delimiter=delimiter), lines):
        assert get_captions(read_source(root, {"data": contents})) == {
            "a.jpg": tuple(clean_text(b) for _, b in rows)
        }


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("image,caption\na.jpg,a dog, running\n", "line 2: the row has more cells"),
        ('image,caption\na.jpg,"a dog\nb.jpg,a cat"\n', "line 2: .* wrongly quoted"),
        ("image,caption\na.jpg,one\n,two\n", "line 3: a caption has no image"),
        (
            "image,report,description\na.jpg,x,y\n",
            "could be in report, description.*--caption-column",
        ),
        ("image,finding\na.jpg,mild chronic gastritis\n", "--caption-column 'finding'"),
        ("thing,finding\na,x\n", "--image-column"),
        ("image,caption,split\na.jpg,x,holdout\n", "line 2: unknown split 'holdout'"),
        ("image,caption\na.jpg," + "x" * 30_000, "line 2: a caption has 30,000 characters"),
        ('{"image": "a.jpg"}\n{"image": oops}', "line 2: invalid JSON"),
        ("[" * 100_000 + "]" * 100_000, "nested"),
        ('{"a.jpg": ' + "[" * 700 + "]" * 700 + "}", "nested"),
        ('{"images": [{"id": 1}], "annotations": [{"category_id": 3}]}', "captions_"),
        (format_coco(["a.jpg"]), "no file for the captioned ids 1"),
        (b"PK\x03\x04\x00\x00\xff\x00\x01" * 9, "cannot be read as a workbook"),
        ("", "empty"),
        ("image,caption\na.jpg,\"['a dog', 'a c\"\n", "line 2: .* truncated"),
        ("image,caption\na.jpg,['a' 'b' ... 'y' 'z']\n", "line 2: .* truncated"),
        ("image,caption\na.jpg,{'en': 'a dog'}\n", "line 2: a caption is an object"),
        ("image,caption (en),caption (de)\na.jpg,dog,Hund\n", r"caption \(en\), caption \(de\)"),
        ('{"image": "a.jpg", "text": "dog", "text (de)": "Hund"}', r"text, text \(de\)"),
        ("image,findings,impression\na.jpg,x,y\n", "could be in findings, impression"),
        ("image,diagnosis,comment\na.jpg,mild chronic gastritis,ok\n", "comment, diagnosis"),
        ("image,filename,report\na.jpg,b.jpg,x\n", "could be in image, filename.*--image-column"),
        ('image,caption\na,"Stop sign\nb,cat\nc,12"\n', "line 2: .* wrongly quoted"),
        ('{"a.jpg": "a dog", "a.jpg": "a pet"}', "'a.jpg' occurs twice"),
        ("image,caption,patient\na.jpg,x,P1\nb.jpg,y,\n", "line 3: patient is empty"),
        ("image,caption,split\na,x,train\nb,x,\nc,x,test\nd,x,\n", "line 3: .* have no split"),
        ("image,caption,split\na,x,train\nb,x,train\nc,x,\nd,x,\n", "line 4: .* have no split"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_or_ambiguous_file_error_states_cause(tmp_path, contents, message):
    with pytest.raises(CapcliError, match=message):
        read_source(tmp_path, {"data.csv": contents})


def test_oversized_file_is_rejected_before_reading(tmp_path):
    with (tmp_path / "data.csv").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(CapcliError, match="larger than"):
        read_records("custom", Source(path=tmp_path / "data.csv"))


def test_column_options_override_inference(tmp_path):
    files = {"data.csv": "Slide,Finding,caption,Case,No,Set\na.jpg,ok,other,P1,007,Validation\n"}
    (record,) = read_source(
        tmp_path,
        files,
        image_column="slide",
        caption_column="finding",
        group_by="case",
        id_column="no",
    )
    assert (record.id, record.captions, record.split, record.group) == ("007", ("ok",), "val", "p1")


def test_name_does_not_match_image_in_other_directory(tmp_path):
    files = {"data.csv": "image,caption\np1/x.jpg,one\n", "p2/x.jpg": "", "p3/x.jpg": ""}
    assert read_source(tmp_path, files)[0].image == tmp_path / "p1/x.jpg"
    with pytest.raises(CapcliError, match="could be"):
        read_source(tmp_path, {"data.csv": "image,caption\nx.jpg,one\n"})


@pytest.mark.parametrize("field", ["is_rejected", "is_precanned"])
def test_flagged_vizwiz_captions_are_dropped(tmp_path, field):
    assert get_captions(read_source(tmp_path, {"data.json": format_coco(**{field: True})})) == {
        "a.jpg": (),
        "b.jpg": (),
    }


def test_hugging_face_imagefolder_gives_splits_and_captions(tmp_path):
    line = json.dumps({"file_name": "x.jpg", "text": "A dog."})
    files = {f"{split}/metadata.jsonl": line for split in ("train", "validation")}
    files |= {f"{split}/x.jpg": "" for split in ("train", "validation", "test")}
    assert [(r.id, r.split, r.captions) for r in read_source(tmp_path, files, path="")] == [
        ("train/x.jpg", "train", ("A dog.",)),
        ("validation/x.jpg", "val", ("A dog.",)),
        ("test/x.jpg", "test", ()),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A dog.\nA pet.\n", ("A dog.", "A pet.")),
        ("FINDINGS: Clear.\nIMPRESSION: Normal.", ("FINDINGS: Clear. IMPRESSION: Normal.",)),
    ],
)
def test_sidecars_are_read_as_captions(tmp_path, text, expected):
    assert get_captions(read_source(tmp_path, {"a.txt": text}, path="")) == {
        "a.jpg": expected,
        "b.jpg": (),
    }


@pytest.mark.parametrize("year", [2014, 2017])
def test_coco_layout_maps_val_to_test_split(tmp_path, year):
    files = {f"annotations/captions_{part}{year}.json": format_coco() for part in ("train", "val")}
    files |= {f"{part}{year}/{name}": "" for part in ("train", "val") for name in EXPECTED}
    records = read_source(tmp_path, files, "coco", "")
    assert get_captions(records) == EXPECTED
    assert [(r.id, r.split) for r in records] == [
        (0, "train"),
        (1, "train"),
        (0, "test"),
        (1, "test"),
    ]


def test_karpathy_splits_resolve_in_2017_layout(tmp_path):
    image = {
        "filepath": "val2014",
        "filename": "COCO_val2014_000000000042.jpg",
        "cocoid": 42,
        "imgid": 0,
    }
    image |= {"split": "restval", "sentences": [{"raw": "A dog.", "tokens": ["typo"]}]}
    files = {"k.json": json.dumps({"images": [image]}), "train2017/000000000042.jpg": ""}
    (record,) = read_source(tmp_path, files, "coco", "", karpathy=tmp_path / "k.json")
    assert (record.id, record.split, record.captions) == (42, "train", ("A dog.",))
    assert record.image.is_file()


def test_original_flickr8k_layout_uses_official_splits(tmp_path):
    files = {
        "text/Flickr8k.token.txt": 'a.jpg#0\t"Open quote\nb.jpg#0\tTwo\n'
        "c.jpg#0\tThree\nd.jpg.1#0\tNone\n"
    }
    for part, name in {"train": "a.jpg", "dev": "b.jpg", "test": "c.jpg"}.items():
        files |= {f"text/Flickr_8k.{part}Images.txt": f"{name}\n", f"Flicker8k_Dataset/{name}": ""}
    skipped = []
    records = read_source(tmp_path, files, "flickr8k", "", skipped=skipped)
    assert get_captions(records) == {
        "a.jpg": ('"Open quote',),
        "b.jpg": ("Two",),
        "c.jpg": ("Three",),
    }
    assert [record.split for record in records] == ["train", "val", "test"]
    assert [entry.reason for entry in skipped] == ["in no official split"]


def test_kaggle_flickr_layouts_are_read(tmp_path):
    files = {"8k/captions.txt": format_csv(), "8k/Images/a.jpg": "", "8k/Images/b.jpg": ""}
    assert get_captions(read_source(tmp_path, files, "flickr8k", "8k")) == EXPECTED
    results = (
        "image_name| comment_number| comment\na.jpg| 0| A dog , wet .\na.jpg| 4   A dog runs .\n"
    )
    files = {
        "30k/flickr30k_images/results.csv": results,
        "30k/flickr30k_images/flickr30k_images/a.jpg": "",
    }
    assert get_captions(read_source(tmp_path, files, "flickr30k", "30k")) == {
        "a.jpg": ("A dog , wet .", "A dog runs .")
    }


@pytest.mark.parametrize(
    "text", ['["Stop"] says a sign [red]', '("Hi") she said (softly)', "[blurred]"]
)
def test_bracketed_sentence_is_not_parsed_as_list(tmp_path, text):
    assert get_captions(read_source(tmp_path, {"data.csv": format_csv([("a.jpg", text)])})) == {
        "a.jpg": (text,)
    }


@pytest.mark.parametrize(
    ("header", "flag", "unused"),
    [
        (("findings", "comment"), None, "comment"),
        (("caption (en)", "caption (de)"), "caption (en)", "caption (de)"),
        (("caption", "caption (de)"), "Caption", "caption (de)"),
    ],
)
def test_caption_column_and_unused_columns_are_recorded(tmp_path, header, flag, unused):
    columns, files = {}, {"data.csv": format_csv([("a.jpg", "right", "wrong")], ("image", *header))}
    (record,) = read_source(tmp_path, files, caption_column=flag, columns=columns)
    assert record.captions == ("right",)
    assert (columns["caption"], columns["not used"]) == ([header[0]], [unused])


@pytest.mark.parametrize("name_first", [True, False])
def test_unbalanced_quotes_in_tsv_do_not_merge_rows(tmp_path, name_first):
    rows = [("image", "caption"), ("a", '"Stop sign'), ("b", "a cat"), ("c", 'a pizza of 12"')]
    text = "".join("\t".join(row if name_first else row[::-1]) + "\n" for row in rows)
    assert get_captions(read_source(tmp_path, {"data.tsv": text, "c.jpg": ""})) == {
        f"{name}.jpg": (caption,) for name, caption in rows[1:]
    }


def test_multiline_report_is_one_caption(tmp_path):
    files = {"data.csv": format_csv([("a", "Lungs clear.\nHowever, the heart is large.")])}
    assert get_captions(read_source(tmp_path, files)) == {
        "a.jpg": ("Lungs clear. However, the heart is large.",)
    }


def test_every_id_of_an_image_is_kept(tmp_path):
    text = "id,image,report\nS001,a.jpg,x\nS002,a.jpg,y\nS003,b.jpg,z\nS004,b.jpg,\n"
    assert [(r.id, r.other_ids, r.captions) for r in read_source(tmp_path, {"data.csv": text})] == [
        ("S001", ("S002",), ("x", "y")),
        ("S003", (), ("z",)),
        ("S004", (), ()),
    ]


def test_per_image_caption_numbers_are_replaced_by_file_names_and_reported(tmp_path):
    notes, text = RecordingReporter(), "id,image,caption\n0,a.jpg,x\n1,a.jpg,y\n0,b.jpg,z\n"
    assert [r.id for r in read_source(tmp_path, {"d.csv": text}, reporter=notes)] == [
        "a.jpg",
        "b.jpg",
    ]
    assert "file names" in notes[0]


@pytest.mark.parametrize(
    ("column", "values", "is_grouped"),
    [
        ("case_id", ("C1", "C2"), True),
        ("Patient", ("Kim", "Lee"), True),
        ("subject", ("s01", "s02"), True),
        ("subject", ("dogs", "cats"), False),
        ("case", ("a man of 45 with a cough", "a girl of 9 with a rash"), False),
    ],
)
def test_case_identifier_column_groups_by_default(tmp_path, column, values, is_grouped):
    rows = [(name, "x", value) for name, value in zip(EXPECTED, values, strict=True)]
    records = read_source(tmp_path, {"data.csv": format_csv(rows, ("image", "caption", column))})
    assert [r.group for r in records] == [value.lower() if is_grouped else None for value in values]


@pytest.mark.parametrize(
    ("directory", "split"),
    [
        *((name, "test") for name in ("data/test", "test_images", "eval", "a/b/Test-2")),
        *(("val2017", "val"), ("train/test_tubes", "train"), ("contest", None)),
    ],
)
@pytest.mark.parametrize("metadata", ["metadata.csv", "data.csv", "DIRECTORY/metadata.csv"])
def test_splits_are_inferred_from_directories_at_any_depth(tmp_path, directory, split, metadata):
    files = {"training/x.jpg": "", "dev/z.jpg": "", f"{directory}/y.jpg": ""}
    if "DIRECTORY" in metadata:
        files |= {
            str(Path(name).with_name("metadata.csv")): format_csv([(Path(name).name, "x")])
            for name in files
        }
    else:
        files[metadata] = format_csv([(name, "x") for name in files])
    records = read_source(tmp_path, files, path="data.csv" if metadata == "data.csv" else "")
    assert {r.image.name: r.split for r in records} == {
        "x.jpg": "train",
        "y.jpg": split,
        "z.jpg": "val",
    }


def test_other_files_in_directory_are_read_or_reported(tmp_path):
    skipped = []
    files = {"a.caption": "A dog.", "c.HEIC": "", "c.TXT": "A wall.", "b.srt": "x", "d.psd": ""}
    assert get_captions(read_source(tmp_path, files, path="", skipped=skipped)) == {
        "a.jpg": ("A dog.",),
        "b.jpg": (),
        "c.HEIC": ("A wall.",),
    }
    assert [Path(entry.path).name for entry in skipped] == ["b.srt", "d.psd"]


def test_directory_without_captions_is_rejected(tmp_path):
    with pytest.raises(CapcliError, match=r"no captions.*a\.srt"):
        read_source(tmp_path, {"a.srt": "A dog."}, path="")


def test_names_without_extensions_resolve_in_linear_time(tmp_path, monkeypatch):
    files = {f"c{i}/views/front.jpg": "" for i in range(200)}
    rows, calls, original = (
        [(name[:-4], "x") for name in files],
        [],
        path_resolver.split_normalized_path,
    )
    monkeypatch.setattr(
        path_resolver, "split_normalized_path", lambda name: calls.append(name) or original(name)
    )
    records = read_source(tmp_path, {"data.csv": format_csv(rows)} | files)
    assert [record.image for record in records] == [tmp_path / name for name in files]
    assert len(calls) < 5 * len(files)
