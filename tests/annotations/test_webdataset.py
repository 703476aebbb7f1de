"""WebDataset shards are grouped by the format's rule, and truncation is reported."""

import gzip
import io
import json
import tarfile

import pytest
from containers import build_tar_file
from sources import read_files

from capcli.errors import CapcliError
from capcli.media.images import read_image_bytes

CAPTIONS = ("A dog on a lawn.", "A brown dog.")
SHARD = build_tar_file(
    {f"{i}.{field}": f"Sample {i}." for i in range(20) for field in ("jpg", "txt")}
)
SAMPLE_BYTES = 4 * tarfile.BLOCKSIZE


def read_shard(tmp_path, members, dataset_type="custom", **options):
    content = members if isinstance(members, bytes) else build_tar_file(members)
    records = read_files(tmp_path, {"shard.tar": content}, (), dataset_type, **options)
    return [(list(map(read_image_bytes, record.paths)), record.captions) for record in records]


@pytest.mark.parametrize(
    "texts",
    [
        {"0.txt": "\r\n".join(CAPTIONS) + "\r\n"},
        {"0.caption.txt": "\n".join(CAPTIONS)},
        {"0.jpg.TXT": "\n".join(CAPTIONS)},
        {"0.1.txt": CAPTIONS[0], "0.2.txt": CAPTIONS[1]},
        {"0.json": json.dumps(CAPTIONS)},
        {
            "0.captions.json": json.dumps(CAPTIONS),
            "0.cls": "3",
            "._0.txt": bytes(8),
            "__meta__/0.json": "{}",
        },
        {"0.metadata.json": json.dumps({"captions": CAPTIONS})},
    ],
    ids="+".join,
)
def test_every_text_field_belongs_to_its_key(tmp_path, texts):
    assert read_shard(tmp_path, {"0.jpg": "dog"} | texts) == [([b"dog"], CAPTIONS)]


def test_report_of_several_lines_stays_one_text(tmp_path):
    members = {"0.jpg": "scan", "0.txt": "Findings: clear lungs.\nImpression: normal."}
    assert read_shard(tmp_path, members)[0][1] == ("Findings: clear lungs. Impression: normal.",)


def test_text_files_option_applies_to_a_shard(tmp_path):
    members = {"0.jpg": "dog", "0.txt": "\n".join(CAPTIONS)}
    assert read_shard(tmp_path, members, text_files="whole")[0][1] == (" ".join(CAPTIONS),)


@pytest.mark.parametrize("keys", [("aB3", "Ab3"), ("v1.0/a", "v1.1/a"), ("scan.1", "scan.2")])
def test_similar_keys_are_separate_samples(tmp_path, keys):
    members = {f"{key}.{field}": key for key in keys for field in ("jpg", "txt")}
    assert read_shard(tmp_path, members) == [([key.encode()], (key,)) for key in keys]


def test_ids_are_the_member_names(tmp_path):
    members = {f"{name}/001.{field}": name for name in ("cats", "dogs") for field in ("jpg", "txt")}
    records = read_files(tmp_path, {"shard.tar": build_tar_file(members)}, ())
    assert [record.id for record in records] == ["cats/001.jpg", "dogs/001.jpg"]


def test_images_of_one_key_are_views_and_a_mask_is_not(tmp_path):
    members = {f"0.{name}.png": name for name in ("front", "left.side", "mask")} | {"0.txt": "Ok."}
    assert read_shard(tmp_path, members) == [([b"front", b"left.side"], ("Ok.",))]


def test_field_names_are_column_names(tmp_path):
    members = {"0.jpg": "dog", "0.question.txt": "What\nis it?", "0.answer.txt": "A dog"}
    (record,) = read_files(tmp_path, {"shard.tar": build_tar_file(members)}, (), "vqa")
    assert (record.question, record.captions) == ("What is it?", ("A dog",))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "content",
    [
        SHARD[: 10 * SAMPLE_BYTES + 100],
        SHARD[: 10 * SAMPLE_BYTES],
        SHARD[: 10 * SAMPLE_BYTES + 515],
        SHARD[: 10 * SAMPLE_BYTES].ljust(len(SHARD), b"\0"),
        SHARD[: 10 * SAMPLE_BYTES + 100].ljust(len(SHARD), b"\0"),
        SHARD[: 20 * SAMPLE_BYTES - 510].ljust(len(SHARD), b"\0"),
        SHARD[:SAMPLE_BYTES] + bytes(SAMPLE_BYTES) + SHARD[2 * SAMPLE_BYTES :],
    ],
    ids=["in header", "at header", "in data", "zero tail", "zero header", "zero text", "zero gap"],
)
def test_truncated_shard_is_rejected(tmp_path, content, compress):
    with pytest.raises(CapcliError, match=r"shard\.tar is truncated"):
        read_shard(tmp_path, compress(content))


@pytest.mark.parametrize("blocking_factor", [1, 20, 128, 2048])
def test_record_padding_is_not_truncation(tmp_path, blocking_factor):
    content = SHARD[: 20 * SAMPLE_BYTES + 2 * tarfile.BLOCKSIZE]
    content += bytes(-len(content) % (blocking_factor * tarfile.BLOCKSIZE))
    assert len(read_shard(tmp_path, content)) == 20


def test_link_is_listed_as_skipped(tmp_path):
    with tarfile.open(fileobj=(buffer := io.BytesIO(SHARD)), mode="a") as archive:
        link = tarfile.TarInfo("20.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, "0.jpg"
        archive.addfile(link)
    assert len(read_shard(tmp_path, buffer.getvalue(), skipped=(skipped := []))) == 20
    assert [entry.path for entry in skipped] == [f"{tmp_path}/shard.tar/20.jpg"]
