from collections import Counter, defaultdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capcli.config.task import QUESTIONS
from capcli.dataset.records import Record, View
from capcli.dataset.splits import assign_splits, check_groups, drop_leaked_records
from capcli.errors import CapcliError


def make_record(index, split=None, key=None, group=None, captions=("text",)):
    view = View(Path(f"{index}.jpg"), str(index if key is None else key))
    return Record(index, (view,), split, captions, group)


def count_splits(records):
    return Counter(r.split for r in assign_splits(records))


def test_held_out_splits_follow_fraction_and_cap():
    assert count_splits([make_record(i) for i in range(5000)]) == pytest.approx(
        {"train": 4000, "val": 500, "test": 500}, abs=60
    )
    assert count_splits([make_record(i) for i in range(56_000)]) == {
        "train": 46_000,
        "val": 5000,
        "test": 5000,
    }


@pytest.mark.parametrize("count", range(3, 20))
def test_small_dataset_has_every_split(count):
    assert set(count_splits([make_record(i, key=f"{count} {i}") for i in range(count)])) == {
        "train",
        "val",
        "test",
    }


def test_validation_is_held_out_of_explicit_training_split():
    records = [make_record(i, "train" if i < 1000 else "test") for i in range(1100)]
    assert count_splits(records) == pytest.approx({"train": 900, "val": 100, "test": 100}, abs=25)
    assert all(r.split == "test" for r in assign_splits(records)[1000:])


def test_unlabelled_test_split_gets_no_other_images():
    assert (
        count_splits([make_record(i) for i in range(99)] + [make_record(99, "test", captions=())])[
            "test"
        ]
        == 1
    )


def test_explicit_splits_are_kept_and_uncaptioned_images_are_unlabelled():
    records = [
        make_record(1, "train"),
        make_record(2, "train"),
        make_record(3, "val"),
        make_record(4, captions=()),
    ]
    assert [r.split for r in assign_splits(records)] == ["train", "train", "val", "unlabelled"]


@given(
    st.lists(
        st.tuples(st.integers(0, 150), st.none() | st.integers(0, 60).map(str)),
        min_size=40,
        max_size=90,
    )
)
def test_duplicates_and_groups_share_a_split(rows):
    splits = defaultdict(set)
    for r in assign_splits(
        [make_record(i, None, key, group) for i, (key, group) in enumerate(rows)]
    ):
        splits["key", r.key].add(r.split)
        splits["group", r.group or f"own {r.id}"].add(r.split)
    assert all(len(assigned_splits) == 1 for assigned_splits in splits.values())


@given(st.lists(st.integers(), min_size=4, unique=True), st.integers(3, 30))
def test_added_rows_move_no_record_out_of_training(keys, initial_count):
    records = [make_record(key) for key in keys]
    for before, after in zip(
        assign_splits(records[:initial_count]), assign_splits(records), strict=False
    ):
        assert before.split != "train" or after.split == "train"


def test_image_in_two_splits_is_reported_and_dropped_from_training():
    remaining, (skipped,) = drop_leaked_records(
        [make_record(1, "train", "same"), make_record(2, "test", "same")]
    )
    assert [r.id for r in remaining] == [2]
    assert skipped.path == "1.jpg" and "2.jpg in test" in skipped.reason


def test_group_in_two_explicit_splits_is_rejected():
    with pytest.raises(CapcliError, match=r"1\.jpg .* in train, 2\.jpg .* in test"):
        check_groups([make_record(1, "train", group="p"), make_record(2, "test", group="p")])


@pytest.mark.parametrize("test_count", [0, 50])
def test_record_without_split_does_not_change_other_assignments(test_count):
    records = [make_record(i, "train" if i < 1000 else "test") for i in range(1000 + test_count)]
    assert assign_splits([*records, make_record("new")])[:-1] == assign_splits(records)


@pytest.mark.parametrize("shares_images", [True, False])
def test_validation_overlaps_training_only_if_test_split_does(shares_images):
    def make_question(image, index, split):
        return Record(0, (View(Path(str(image)), str(image)),), split, ("x",), question=f"q{index}")

    test_records = [
        make_question(image if shares_images else 900 + image, 9, "test") for image in range(290)
    ]
    assigned = assign_splits(
        [make_question(i, n, "train") for i in range(300) for n in range(6)] + test_records,
        QUESTIONS,
    )
    train, val = ([r.key for r in assigned if r.split == split] for split in ("train", "val"))
    assert len(val) == pytest.approx(180, abs=50) and assigned[-290:] == test_records
    assert len(set(val) & set(train)) == (len(set(val)) if shares_images else 0)
