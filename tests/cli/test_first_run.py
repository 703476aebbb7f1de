"""First use: the starter models, the demo, help texts, and the documented commands."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from containers import build_workbook
from PIL import Image
from scenes import ENCODER, render_scenes

from capcli.cli.app import app
from capcli.workspace.layout import STARTER_PATH

ROOT = Path(__file__).parents[2]


def save_gradient(path, color):
    """Save a faint gradient of `color`; a uniform image would be skipped as blank."""
    gradient = Image.linear_gradient("L").resize((64, 48)).convert("RGB")
    Image.blend(Image.new("RGB", (64, 48), color), gradient, 0.1).save(path)


def list_commands(command=None, path=()):
    command = command or typer.main.get_command(app)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_commands(subcommand, (*path, name))
    if not hasattr(command, "commands"):
        yield path, command


def parse_command_lines(text):
    lines = re.findall(r"^ *(?:torchrun .*-m )?capcli (.*)", text.replace("\\\n", " "), re.M)
    return [shlex.split(line, comments=True) for line in lines]


def test_starter_is_default_until_model_is_trained(cli, trained, tmp_path):
    photo = trained.images / trained.scenes[0].name
    first = cli("caption", photo)
    assert "starter model" in first.err and len(first.out.split()) > 3
    assert STARTER_PATH.stat().st_size < 8e6 and not Path("capcli-work").exists()
    shutil.copytree(trained.workspace, "capcli-work")
    assert "starter" not in cli("caption", photo).err


def test_starters_resolve_by_name_and_ask_has_default_model(cli):
    save_gradient("red.png", "red")
    assert "red" in cli("caption", "red.png", "-m", "starter").out.lower()
    assert len(cli("caption", "red.png", "-m", "starter-small").out.split()) > 3
    result = cli("ask", "red.png", "What colour is this?")
    assert result.out == "Red.\n" and "SmolVLM" in result.err


def test_caption_process_prints_only_caption_and_note(tmp_path):
    save_gradient(tmp_path / "red.png", "red")
    command = [sys.executable, "-m", "capcli", "caption", "red.png", "-m", "starter-small"]
    for _ in range(2):  # the first may download the encoder
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert len(result.stdout.splitlines()) == 1
    assert (
        result.stderr.startswith("red.png is out-of-distribution")
        and len(result.stderr.splitlines()) == 1
    )


def test_demo_writes_only_to_its_directory(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CAPCLI_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("CAPCLI_WORKSPACE", str(tmp_path / "workspace"))
    result = cli("demo", "--scenes", 30)
    assert re.findall(r"\$ capcli (\w+)", result.err) == [
        "preprocess",
        "train",
        "evaluate",
        "caption",
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["capcli-demo"]
    assert Path("capcli-demo/report.html").exists() and list(tmp_path.glob("*/attention/*.png"))
    assert "other files" in cli("demo", ".", status=1).err


@pytest.mark.parametrize("path", [path for path, _ in list_commands()], ids=" ".join)
def test_command_help_has_example(cli, path):
    assert f"Example: capcli {' '.join(path)}" in cli(*path, "--help").out


def test_shell_completion_lists_commands():
    completion_variables = {
        "_CAPCLI_COMPLETE": "complete_bash",
        "COMP_WORDS": "capcli prep",
        "COMP_CWORD": "1",
    }
    completions = subprocess.check_output(
        [sys.executable, "-m", "capcli"], env=os.environ | completion_variables
    )
    assert completions.split() == [b"preprocess"]


@pytest.mark.parametrize(
    "page", sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")]), ids=lambda path: path.name
)
def test_documented_commands_parse_and_links_exist(page):
    text, commands_by_path = page.read_text("utf-8"), dict(list_commands())
    for words in parse_command_lines(text):
        path = next(path for path in commands_by_path if tuple(words[: len(path)]) == path)
        commands_by_path[path].make_context("capcli", words[len(path) :])
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()


def test_readme_pipeline_runs(cli, tmp_path):
    rows = [(scene.name, scene.caption) for scene in render_scenes(tmp_path, 12)]
    Path("reports.xlsx").write_bytes(build_workbook("xlsx", {"a": [("image", "report"), *rows]}))
    Path("captions.csv").unlink()  # the README writes a file of this name
    Path("new-photos").mkdir()
    for name in ("new-photos/a.jpg", "photo.jpg"):
        save_gradient(name, "green")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    command_lines = [words for block in blocks for words in parse_command_lines(block)]
    outputs = {
        words[0]: cli(*words).out for words in command_lines if words[0] not in ("demo", "serve")
    }
    assert "ROUGE-L" in outputs["evaluate"] and "a.jpg" in Path("captions.csv").read_text()


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.sh")), ids=lambda path: path.name)
def test_example_script_runs(cli, tmp_path, script):
    """Collect the script's commands with bash, then run them on 12 scenes with a small encoder."""
    scenes = render_scenes(tmp_path / "data/Flicker8k_Dataset", 12)
    tokens = "".join(f"{scene.name}#0\t{scene.caption}\n" for scene in scenes)
    Path("data/Flickr8k.token.txt").write_text(tokens)
    for split, split_scenes in (
        ("train", scenes[:8]),
        ("dev", scenes[8:10]),
        ("test", scenes[10:]),
    ):
        Path(f"data/Flickr_8k.{split}Images.txt").write_text(
            "\n".join(scene.name for scene in split_scenes)
        )
    echo_script = 'capcli() { echo capcli "${@@Q}"; }; source "$0" "$@"'
    arguments = ["data", "results.json"] if "best" in script.name else ["data"]
    echoed_commands = subprocess.check_output(
        ["bash", "-c", echo_script, script, *arguments], text=True
    )
    for words in parse_command_lines(echoed_commands):
        takes_encoder = words[0] == "preprocess" or "--encoder" in words
        encoder_flags = (
            ["--encoder", ENCODER, "--image-size", 64, "--grid", 2] if takes_encoder else []
        )
        last_result = cli(*words, *encoder_flags, *["--epochs", 1] * (words[0] == "train"))
    assert "CIDEr-D" in last_result.out
    assert len(json.loads(next(tmp_path.glob("*results.json")).read_text())) == 2
