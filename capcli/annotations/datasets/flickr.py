"""Flickr8k and Flickr30k, in their original and Kaggle layouts."""

from dataclasses import replace
from pathlib import Path

from capcli.annotations.formats.detection import read_rows
from capcli.annotations.path_resolver import ImageLocator
from capcli.annotations.rows import build_records
from capcli.annotations.source import Source
from capcli.dataset.records import SPLITS, Record, Skipped
from capcli.errors import CapcliError

FLICKR8K_CAPTION_FILES = ("Flickr8k.token.txt", "captions.txt")


def read_flickr8k(source: Source) -> list[Record]:
    return _read_flickr(
        source,
        FLICKR8K_CAPTION_FILES,
        [f"Flickr_8k.{part}Images.txt" for part in ("train", "dev", "test")],
        ("Flicker8k_Dataset", "Flickr8k_Dataset", "Images"),
        "or add --download (about 1 GB)",
    )


def read_flickr30k(source: Source) -> list[Record]:
    return _read_flickr(
        source,
        ("results_20130124.token", "results.csv", "captions.txt"),
        [f"{split}.txt" for split in SPLITS],
        ("flickr30k-images", "flickr30k_images", "Images"),
        "or use `capcli preprocess karpathy dataset_flickr30k.json --images DIR`",
    )


def find_paths_by_name(root: Path, *names: str) -> list[Path]:
    """Find `names` in `root` and its direct subdirectories, ignoring case."""
    directories = [root, *root.glob("[!._]*/")] if root.is_dir() else []
    paths = [path for directory in directories for path in sorted(directory.iterdir())]
    return [path for name in names for path in paths if path.name.lower() == name.lower()]


def _read_flickr(
    source: Source,
    caption_files: tuple[str, ...],
    split_lists: list[str],
    image_directories: tuple[str, ...],
    alternative_advice: str,
) -> list[Record]:
    root = source.path
    caption_paths = find_paths_by_name(root, *caption_files)
    if not caption_paths:
        raise CapcliError(
            f"No captions in {root}. Expected {' or '.join(caption_files)}, with the images in "
            f"{' or '.join(image_directories)}. Pass the directory that contains them, "
            f"{alternative_advice}."
        )
    rows = read_rows(caption_paths[0], source)
    # Archives often extract to a directory nested in another of the same name.
    directories = sorted(
        find_paths_by_name(root, *image_directories), key=lambda path: -len(path.parts)
    )
    locator = ImageLocator(directories[0] if directories else root, accepts_images_option=False)

    split_list_paths = {name: find_paths_by_name(root, name) for name in split_lists}
    if not any(split_list_paths.values()):
        source.reporter.note(
            "The official split lists are absent, so scores will not match papers."
        )
        return build_records(rows, locator, source)
    if missing := [name for name, paths in split_list_paths.items() if not paths]:
        raise CapcliError(f"{root} has some of the official split lists but not {missing[0]}.")
    splits_by_image: dict[str, list[str]] = {}
    for split, paths in zip(SPLITS, split_list_paths.values(), strict=True):
        for name in dict.fromkeys(source.read_text(paths[0]).split()):
            splits_by_image.setdefault(name if "." in name else f"{name}.jpg", []).append(split)
    source.skipped.extend(
        Skipped(str(locator.root / name), "in no official split")
        for name in dict.fromkeys(str(row.image) for row in rows)
        if name not in splits_by_image
    )
    split_rows = (
        replace(row, split=split)
        for row in rows
        for split in splits_by_image.get(str(row.image), ())
    )
    return build_records(split_rows, locator, source)
