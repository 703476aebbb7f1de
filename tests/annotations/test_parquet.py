"""A Parquet file's schema and metadata decide how it is read."""

import hashlib
import io
import json

import numpy as np
import pyarrow as pa
import pytest
from containers import build_parquet_file
from PIL import Image
from pyarrow import parquet
from pyarrow.parquet import encryption
from recording_reporter import RecordingReporter
from sources import read_files

from capcli.errors import CapcliError
from capcli.media.images import read_image_bytes


def encode_png(color):
    Image.new("RGB", (8, 8), color).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


RED, BLUE, GREEN = map(encode_png, ("red", "blue", "green"))
IMAGES = [{"bytes": RED, "path": "red.png"}, {"bytes": BLUE, "path": "blue.png"}]
CAPTIONS = ["A red square.", "A blue square."]
EXPECTED = [([RED], (CAPTIONS[0],)), ([BLUE], (CAPTIONS[1],))]
DIGESTS = [hashlib.sha256(image).digest() for image in (RED, BLUE)]
QUESTIONS = {"image": IMAGES, "question": ["Which?", "How many?"]}
CHATS = [
    [{"role": "user", "content": "Describe."}, {"role": "assistant", "content": caption}]
    for caption in CAPTIONS
]


def write_table(columns, features=None, metadata=None, **options):
    """`features` are serialized as the `datasets` library does."""
    if features:
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(pa.table(columns, metadata=metadata), buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def read_table(tmp_path, columns, features=None, dataset_type="custom", **options):
    return read_files(
        tmp_path, {"data": write_table(columns, features)}, (), dataset_type, **options
    )


def load_contents(records):
    return [(list(map(read_image_bytes, record.paths)), record.captions) for record in records]


def create_class_label(*names):
    return {"names": names, "_type": "ClassLabel"}


def test_class_labels_become_their_names(tmp_path):
    columns = QUESTIONS | {"answer": [1, -1], "split": [0, 1]}
    features = {
        "answer": create_class_label("no", "yes"),
        "split": create_class_label("val", "test"),
    }
    records = read_table(tmp_path, columns, features, "vqa")
    assert [(r.captions, r.split) for r in records] == [(("yes",), "val"), ((), "test")]


LABELS = create_class_label(*CAPTIONS)


@pytest.mark.parametrize(
    ("captions", "feature"),
    [
        ([[0], [1]], {"feature": LABELS, "_type": "List"}),
        ([[0], [1]], [LABELS]),
        ([{"text": 0}, {"text": 1}], {"text": LABELS}),
        ([{"text": [0]}, {"text": [1]}], {"feature": {"text": LABELS}, "_type": "Sequence"}),
        (CAPTIONS, LABELS),  # stale metadata of a column that was replaced
    ],
)
def test_nested_class_labels_become_their_names(tmp_path, captions, feature):
    records = read_table(tmp_path, {"image": IMAGES, "caption": captions}, {"caption": feature})
    assert load_contents(records) == EXPECTED


def test_class_label_without_a_name_is_an_error(tmp_path):
    with pytest.raises(CapcliError, match=r"row 2, column caption.*class label 2"):
        read_table(tmp_path, {"image": IMAGES, "caption": [0, 2]}, {"caption": LABELS})


def test_second_view_that_is_null_in_the_first_row_is_kept(tmp_path):
    columns = {"image_1": IMAGES, "image_2": [None, {"bytes": GREEN, "path": "green.png"}]}
    records = read_table(tmp_path, columns | {"caption": CAPTIONS})
    assert [views for views, _ in load_contents(records)] == [[RED], [BLUE, GREEN]]


@pytest.mark.parametrize(
    "columns",
    [
        {"jpg": [RED, BLUE], "sha": DIGESTS},
        {"payload": [RED, BLUE], "sha": DIGESTS, "embedding": [bytes(512)] * 2},
        {"image": pa.array([RED, BLUE], pa.binary_view())},
        {"image": pa.array([RED, BLUE]).dictionary_encode()},
        {"image": pa.array([[RED], [BLUE]], pa.list_view(pa.large_binary()))},
        {"image": ["red.png", "blue.png"], "sha": DIGESTS},
        {"image": [b"red.png", b"blue.png"], "caption": [text.encode() for text in CAPTIONS]},
        {"scan.v1": IMAGES, "input_ids": [[1, 2], [3]]},
    ],
    ids=lambda columns: "+".join(f"{f.name}:{f.type}" for f in pa.table(columns).schema),
)
def test_image_column_is_found_for_every_storage_type(tmp_path, columns):
    files = {"data": write_table({"caption": CAPTIONS} | columns), "red.png": RED, "blue.png": BLUE}
    assert load_contents(read_files(tmp_path, files, ())) == EXPECTED


def test_binary_captions_in_another_encoding_are_rejected(tmp_path):
    with pytest.raises(CapcliError, match="column caption is not UTF-8"):
        read_table(tmp_path, {"image": IMAGES, "caption": [b"A dog.", "A café.".encode("cp1252")]})


def test_audio_feature_is_not_a_view(tmp_path):
    columns = {
        "scan": IMAGES,
        "speech": [{"bytes": b"RIFF", "path": "a.wav"}] * 2,
        "text": CAPTIONS,
    }
    features = {"scan": {"_type": "Image"}, "speech": {"_type": "Audio"}}
    assert load_contents(read_table(tmp_path, columns, features)) == EXPECTED


@pytest.mark.parametrize(
    "messages",
    [
        pa.array(map(json.dumps, CHATS), pa.json_()),
        pa.array([list(map(json.dumps, chat)) for chat in CHATS]).cast(pa.list_(pa.json_())),
        [{key: [turn[key] for turn in chat] for key in chat[0]} for chat in CHATS],
    ],
    ids=["Json", "List(Json)", "Sequence(dict)"],
)
def test_messages_are_decoded(tmp_path, messages):
    assert load_contents(read_table(tmp_path, {"image": IMAGES, "messages": messages})) == EXPECTED


def test_messages_that_are_null_in_the_first_row_are_decoded(tmp_path):
    records = read_table(tmp_path, {"image": IMAGES, "messages": [None, CHATS[1]]})
    assert load_contents(records) == [([RED], ()), EXPECTED[1]]


def test_images_inside_messages_are_read(tmp_path):
    messages = [
        [
            None,
            {"role": "user", "content": [{"text": "Describe."}, {"image": image}]},
            {"role": "assistant", "content": [{"text": caption}]},
        ]
        for image, caption in zip(IMAGES, CAPTIONS, strict=True)
    ]
    assert load_contents(read_table(tmp_path, {"messages": messages})) == EXPECTED


@pytest.mark.parametrize(
    ("answers", "expected"),
    [([[2, 2], [3]], [("2", "2"), ("3",)]), (pa.array([0.1, 2], pa.float32()), [("0.1",), ("2",)])],
)
def test_numeric_answers_are_read(tmp_path, answers, expected):
    records = read_table(tmp_path, QUESTIONS | {"answers": answers}, dataset_type="vqa")
    assert [record.captions for record in records] == expected


@pytest.mark.parametrize(
    ("choices", "answers", "expected"),
    [
        ([["red", "blue"], ["2", "1", "3"]], [0, 1], [("red",), ("1",)]),
        ([["red", "blue"], ["2", "1", "3"]], [2, 1], [("blue",), ("2",)]),
        ([["red", "blue"], ["2", "1", "3"]], [0, -1], [("red",), ()]),
        ([["5", "7"], ["2", "1", "3"]], [7, 2], [("7",), ("2",)]),
        ([[3, 1], [2, 1, 0]], [1, 0], [("1",), ("0",)]),
    ],
    ids=["from 0", "from 1", "hidden", "text", "numeric choices"],
)
def test_answer_index_selects_its_choice(tmp_path, choices, answers, expected):
    records = read_table(
        tmp_path, QUESTIONS | {"choices": choices, "answer": answers}, dataset_type="vqa"
    )
    assert [record.captions for record in records] == expected


def test_column_that_is_named_as_an_index_gives_the_answers(tmp_path):
    columns = QUESTIONS | {"choices": [["1", "0"]] * 2, "correct_choice_idx": [0, 1]}
    assert [r.captions for r in read_table(tmp_path, columns, dataset_type="vqa")] == [
        ("1",),
        ("0",),
    ]


def test_answers_that_fit_as_index_and_as_text_are_rejected(tmp_path):
    columns = QUESTIONS | {"choices": [["2", "1", "3"]] * 2, "answer": [1, 2]}
    with pytest.raises(CapcliError, match="text of a choice or its index"):
        read_table(tmp_path, columns, dataset_type="vqa")


def test_pandas_range_index_gives_the_ids(tmp_path):
    index = {"kind": "range", "name": "id", "start": 101, "stop": 103, "step": 1}
    metadata = {"pandas": json.dumps({"index_columns": [index]})}
    content = write_table({"image": IMAGES, "caption": CAPTIONS}, metadata=metadata)
    assert [record.id for record in read_files(tmp_path, {"data": content}, ())] == [101, 102]


def test_column_with_an_out_of_range_timestamp_is_reported(tmp_path):
    statistics = pa.array([{"max": 2**62}] * 2, pa.struct({"max": pa.timestamp("us")}))
    columns = {"image": IMAGES, "caption": CAPTIONS, "statistics": statistics}
    assert (
        load_contents(read_table(tmp_path, columns, reporter=(notes := RecordingReporter())))
        == EXPECTED
    )
    assert "the column statistics was not read" in notes[0]


def test_page_with_a_wrong_checksum_is_rejected(tmp_path):
    options = {"write_page_checksum": True, "write_statistics": False, "compression": "none"}
    content = build_parquet_file([{"image": "a.jpg", "caption": "A dog."}], **options)
    with pytest.raises(CapcliError, match="checksum"):
        read_files(tmp_path, {"data": content.replace(b"A dog.", b"A fog.")}, ["a.jpg"])


def test_encrypted_columns_are_rejected(tmp_path):
    class PlaintextKms(encryption.KmsClient):
        def wrap_key(self, key_bytes, master_key_identifier):
            return key_bytes.hex()

    properties = encryption.CryptoFactory(lambda _: PlaintextKms()).file_encryption_properties(
        encryption.KmsConnectionConfig(),
        encryption.EncryptionConfiguration(
            "footer", column_keys={"column": ["caption"]}, plaintext_footer=True
        ),
    )
    content = write_table({"image": IMAGES, "caption": CAPTIONS}, encryption_properties=properties)
    with pytest.raises(CapcliError, match="has encrypted columns"):
        read_files(tmp_path, {"data": content}, ())


@pytest.mark.parametrize("store_schema", [True, False])
@pytest.mark.parametrize("is_nested", [True, False])
def test_dictionary_of_too_much_text_is_rejected_before_it_is_expanded(
    tmp_path, monkeypatch, store_schema, is_nested
):
    captions = pa.DictionaryArray.from_arrays(np.zeros(100_000, np.int8), ["x" * 10_000])
    if is_nested:
        captions = pa.ListArray.from_arrays(np.arange(100_001, dtype=np.int32), captions)
    content = write_table({"caption": captions}, store_schema=store_schema)
    monkeypatch.delattr(parquet.ParquetFile, "iter_batches")
    with pytest.raises(CapcliError, match="more than 512 MiB of text"):
        read_files(tmp_path, {"data": content}, ())
