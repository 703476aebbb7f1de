import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from command_flags import find_unknown_flags
from huggingface_hub.constants import HF_HOME
from hypothesis import settings
from scenes import ENCODER, render_scenes

import capcli
from capcli.cli.app import main
from capcli.config.recipe import EncoderChoice, Recipe

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _isolated_environment(tmp_path_factory):
    os.environ["HF_HOME"] = HF_HOME  # keep using the existing download cache
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    for name in ("CAPCLI_WORKSPACE", "CAPCLI_STORE"):
        os.environ.pop(name, None)


@pytest.fixture
def real_data():
    directory = Path(os.environ.get("CAPCLI_DATA", Path(__file__).parents[2] / "shared/data"))
    if not directory.is_dir():
        pytest.skip("CAPCLI_DATA is not a directory of real datasets")
    return directory


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run the CLI in an empty directory. Checks the exit status, and that advised flags exist."""
    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["capcli", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        assert exit_info.value.code in (status if isinstance(status, tuple) else [status]), err
        if error_message := err.partition("Error: ")[2]:
            assert not find_unknown_flags(error_message, sys.argv[1:]), err
        return SimpleNamespace(out=out, err=err, json=lambda: json.loads(out))

    return run_cli


@pytest.fixture(scope="session")
def trained(tmp_path_factory, _isolated_environment):
    """Synthetic scenes, their features from a pretrained encoder, and a soft-attention run."""
    directory = tmp_path_factory.mktemp("trained")
    images, workspace = directory / "images", directory / "capcli-work"
    scenes = render_scenes(images, 240)
    capcli.preprocess(
        "custom", images / "captions.csv", name="scenes", encoder=ENCODER, workspace=workspace
    )
    result = capcli.train(name="soft", width=64, epochs=10, lr=0.004, workspace=workspace)
    return SimpleNamespace(images=images, workspace=workspace, scenes=scenes, result=result)


@pytest.fixture
def workspace(trained, tmp_path):
    """A copy of the trained workspace, at the default location for `cli`."""
    return shutil.copytree(trained.workspace, tmp_path / "capcli-work")


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    from tiny_vlm import save_tiny_vlm

    return save_tiny_vlm(tmp_path_factory.mktemp("private") / "tiny")


@pytest.fixture(scope="session")
def recipe():
    return Recipe(
        choice=EncoderChoice(encoder="toy"),
        weights_hash="0",
        layer="last",
        image_size=32,
        interpolation="bilinear",
        mean=(0, 0, 0),
        std=(1, 1, 1),
        grid=2,
        width=8,
        precision="fp32",
    )


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    paths = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    if not (path := next(filter(None, paths), None)):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)
