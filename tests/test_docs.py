"""The manual: its examples run, the options that it names exist, and its links lead somewhere.

A page's examples run in order, in one folder, on small stand-ins for the files and models that they name.
"""

import re
import shlex
import shutil
import subprocess
import sys
import threading
import tomllib
from functools import cache
from pathlib import Path

import av
import numpy as np
import pytest
import timm
import uvicorn
from markdown_it import MarkdownIt
from PIL import Image
from torch import nn

from quarterturn.cli.commands import app
from quarterturn.data.downloads import Download
from quarterturn.models import loading

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The commands on these pages are real measurements, so they are only parsed.
MEASUREMENTS = {"results.md", "reproduce.md", "speed.md"}
COMMANDS = {name: app[name] for name in app if not name.startswith("-")}
SMALLER = {
    "attach": {"--steps": "2"},
    "bench": {"--limit": "4"},
    "diagnose": {"--limit": "4"},
    "serve": {"--port": "0"},
}


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def inline(page):
    return [child for token in tokens(page) for child in token.children or ()]


def blocks(page, *languages):
    return [token for token in tokens(page) if token.type == "fence" and token.info in languages]


def shell_lines(block):
    lines = block.content.replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def arguments_of(words):
    """What a shell line gives to quarterturn, also behind a pipe or `torchrun -m`."""
    at = next((at for at, word in enumerate(words) if Path(word).name == "quarterturn"), None)
    return None if at is None else words[at + 1 :]


def is_quick(words):
    """The others need more processes, or a minute. They have tests of their own, and are only parsed here."""
    return arguments_of(words) and not {"torchrun", "--cluster", "demo"} & set(words)


def examples(page):
    return [
        block
        for block in blocks(page, "python", "sh")
        if block.info == "python"
        or (page.name not in MEASUREMENTS and any(map(is_quick, shell_lines(block))))
    ]


class MyNetwork(nn.Sequential):
    def __init__(self):
        stages = [nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3, 2), nn.ReLU()]
        super().__init__(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))


@pytest.fixture
def workplace(tmp_path, monkeypatch, data_root, model_file, classifier_only, unseen, class_folders):
    """A current folder with what the examples name, in which every picture is a rendered letter."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    for name in ("training_photos", "camera_samples", "photos", "letters", "pets", "frames"):
        shutil.copytree(class_folders, name)
    Path("incoming").mkdir()
    for name, image in zip(("1.jpg", "2.jpg", "incoming/1.jpg"), unseen.images, strict=False):
        Image.fromarray(image).save(name)
    with av.open("camera.mp4", "w") as video:
        stream = video.add_stream("mpeg4", 10, height=32, width=32)
        for image in unseen.images[:3]:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        video.mux(stream.encode())
    shutil.copy(model_file, "ready.safetensors")

    cifar = tmp_path / "data/cifar-10-batches-bin"
    cifar.mkdir(parents=True)
    (cifar.parent / "frost").symlink_to(data_root / "frost")
    planes = unseen.images.transpose(0, 3, 1, 2).reshape(len(unseen), -1)
    records = np.column_stack([unseen.labels, planes]).astype(np.uint8)
    records[:20].tofile(cifar / "test_batch.bin")
    for number in range(1, 6):
        records[20 + number :: 25].tofile(cifar / f"data_batch_{number}.bin")
    (cifar / "batches.meta.txt").write_text("\n".join(unseen.classes))
    monkeypatch.setenv("QUARTERTURN_DATA", str(cifar.parent))

    def present(download):
        path = cifar.parent / download.path
        assert path.exists(), f"an example would download {download.url}; give it a stand-in"
        return path

    def from_library(library, name, *_):
        assert library == "timm" and name in timm.list_pretrained(), f"no stand-in for {library}:{name}"
        return classifier_only.clone()

    monkeypatch.setattr(Download, "fetch", present)
    monkeypatch.setattr(loading, "_from_library", from_library)
    monkeypatch.setitem(loading.BUNDLED, "cifar10-resnet26", model_file)


def shrunk(arguments):
    arguments = list(arguments)
    for option, value in SMALLER.get(arguments[0], {}).items():
        if option in arguments:
            arguments[arguments.index(option) + 1] = value
        else:
            arguments += [option, value]
    return arguments + ["--set", "epochs=1"] * (arguments[0] == "train")


def while_serving(requests, run=uvicorn.Server.run):
    """In place of running until Ctrl-C, a server answers a block's curl lines and stops."""

    def briefly(server, sockets):
        address = f"127.0.0.1:{sockets[0].getsockname()[1]}"
        thread = threading.Thread(target=run, args=(server, sockets))
        thread.start()
        try:
            for words in requests:
                assert any(word.startswith("localhost:8000/") for word in words), words
                words = [word.replace("localhost:8000", address) for word in words]
                answer = subprocess.check_output([*words, "--fail", "--noproxy", "*", "-sS"], timeout=60)
                assert b'"predictions"' in answer
        finally:
            server.should_exit = True
            thread.join()

    return briefly


def run_shell(block, cli, monkeypatch):
    lines = shell_lines(block)
    requests = [words for words in lines if words[0] == "curl" and shutil.which("curl")]
    monkeypatch.setattr(uvicorn.Server, "run", while_serving(requests))
    for words in filter(is_quick, lines):
        arguments = arguments_of(words)
        piped = subprocess.check_output(words[: words.index("|")]) if "|" in words else b""
        Path("stdin").write_bytes(piped)
        with open("stdin") as stdin, monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", stdin)
            status, output, errors = cli(*shrunk(arguments))
        assert status == 0, f"{shlex.join(words)}\n{errors}"
        assert output or arguments[0] == "serve", shlex.join(words)
        if "--out" in words:
            assert Path(words[words.index("--out") + 1]).exists(), shlex.join(words)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.stem)
def test_the_examples_run(page, workplace, unseen, cli, monkeypatch):
    names = {"images": unseen.images[:16], "MyNetwork": MyNetwork}
    for block in examples(page):
        if block.info == "python":
            # The padding makes a traceback give the page's own line numbers.
            exec(compile("\n" * (block.map[0] + 1) + block.content, page, "exec"), names)
        else:
            run_shell(block, cli, monkeypatch)


def test_every_command_line_is_well_formed():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    targets = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    shown = set()
    for words in (words for page in PAGES for block in blocks(page, "sh") for words in shell_lines(block)):
        if arguments := arguments_of(words):
            command, *_ = app.parse_args(arguments, print_error=False, exit_on_error=False)
            shown.add(command.__name__)
        elif words[:2] == ["pip", "install"]:
            assert set(re.findall(r"\w+", "".join(re.findall(r"\[.*]", words[2])))) <= set(extras), words
        elif words[0] == "make":
            assert words[1] in targets
    assert shown >= set(COMMANDS) - {"demo"}


def test_no_block_escapes_these_tests_by_its_language():
    assert {token.info for page in PAGES for token in tokens(page) if token.type == "fence"} <= {
        "python", "sh", "json", "text",
    }  # fmt: skip


def test_the_options_named_in_the_text_exist():
    known = {
        name
        for command in COMMANDS.values()
        for a in command.assemble_argument_collection()
        for name in a.names
    }
    named = {
        (page.name, option)
        for page in PAGES
        if page.name not in ("results.md", "speed.md", "development.md")  # they also describe scripts
        for span in inline(page)
        if span.type == "code_inline" and not span.content.startswith(("pip ", "python "))
        for option in re.findall(r"(?<!\S)--[\w-]+", span.content)
    }
    assert named
    assert not {(page, option) for page, option in named if option not in {*known, "--help"}}


def anchors(page):
    """As GitHub makes them."""
    headings = [tokens(page)[at + 1] for at, token in enumerate(tokens(page)) if token.type == "heading_open"]
    texts = ("".join(child.content for child in heading.children) for heading in headings)
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in texts}


def links(page):
    for span in inline(page):
        target = span.attrs.get("href") or span.attrs.get("src")
        if target and "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    broken = [
        f"{page.name} -> {path.name}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken
    assert {path for path, _ in links(PAGES[0])} >= {page.resolve() for page in PAGES[1:]}
