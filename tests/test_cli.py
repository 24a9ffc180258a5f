import csv
import io
import json
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import av
import numpy as np
import pytest
from PIL import Image

import quarterturn as qt
from quarterturn.cli.commands import app
from quarterturn.data.video import read_frames
from quarterturn.workflows.demo import demo

JSONL = ("--format", "jsonl")


@pytest.fixture
def frames(unseen, tmp_path):
    (tmp_path / "frames").mkdir()
    for number, image in enumerate(qt.corrupt(unseen.images[:11], "impulse_noise"), 1):
        Image.fromarray(image).save(tmp_path / f"frames/{number}.png")
    return [tmp_path / f"frames/{number}.png" for number in range(1, 12)]


def rows(output):
    return [json.loads(line) for line in output.splitlines()]


def confidences(output):
    return pytest.approx([row["confidence"] for row in rows(output)], abs=1e-5)


def write_video(path, images, degrees=0, mirrored=False, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(
            "mpeg4", 10, height=images.shape[1], width=images.shape[2], bit_rate=10**7
        )
        if degrees or mirrored:
            stream.set_display_rotation(degrees, hflip=mirrored)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode())


def test_predict_plays_frames_in_natural_order_with_the_librarys_answers(cli, model, model_file, frames):
    status, output, errors = cli(
        "predict", model_file, frames[0].parent, *JSONL, "--top", 3, "--set", "views=4"
    )
    adapted, plain = qt.Adapter(model, views=4)(frames), qt.Adapter(model, "none")(frames)
    assert status == 0 and "11 images" in errors
    assert [row["source"] for row in rows(output)] == list(map(str, frames))
    assert adapted.max(1).values.tolist() == confidences(output)
    for row, after, before in zip(rows(output), adapted, plain, strict=True):
        assert [answer["label"] for answer in row["top"]] == [model.classes[i] for i in after.topk(3).indices]
        assert row["unadapted"]["confidence"] == pytest.approx(before.max().item(), abs=1e-5)


def test_state_carries_adaptation_from_run_to_run(cli, model_file, frames, tmp_path):
    command = ("predict", model_file, *JSONL, "--set", "lr=0.01", "--set", "views=4")
    parts = [cli(*command, *part, "--state", tmp_path / "state")[1] for part in (frames[:5], frames[5:])]
    assert [row["confidence"] for row in rows("".join(parts))] == confidences(cli(*command, *frames)[1])
    saved = (tmp_path / "state").read_bytes()
    status, _, errors = cli(
        "predict", model_file, frames[0], "--state", tmp_path / "state", "--method", "ttt"
    )
    assert status == 2 and "saved with method=auto" in errors
    assert (tmp_path / "state").read_bytes() == saved


def test_damaged_files_are_named_and_change_no_other_answer(cli, model_file, frames):
    command = ("predict", model_file, frames[0].parent, *JSONL, "--set", "views=4")
    clean = cli(*command)[1]
    damaged = {"2a.png": b"", "3a.jpg": b"text", "4a.png": frames[0].read_bytes()[:500], "5a.mp4": b"text"}
    for name, content in damaged.items():
        (frames[0].parent / name).write_bytes(content)
    status, output, errors = cli(*command)
    assert (status, output) == (3, clean) and all(name in errors for name in damaged)


def test_names_stay_text_in_a_spreadsheet_and_on_a_terminal(cli, model_file, frames, monkeypatch):
    monkeypatch.chdir(frames[0].parent)
    names = ["=SUM(1,2).png", "@a.png", "b\r\x1b[2J.png"]
    for frame, name in zip(frames, names, strict=False):
        frame.rename(name)
    output = cli("predict", model_file, *names, "--method", "none", "--format", "csv", "--top", 2)[1]
    table = list(csv.DictReader(io.StringIO(output, newline="")))
    assert [row["source"] for row in table] == ["'=SUM(1,2).png", "'@a.png", names[2]]
    assert {"label", "confidence", "unadapted_label", "label_2"} < set(table[0])
    assert "b\\r\\x1b[2J.png" in cli("predict", model_file, *names, "--method", "none")[1]


def test_arrays_tables_and_standard_input_give_the_same_answers(cli, model_file, frames, tmp_path):
    command = ("predict", str(model_file), "--method", "none", *JSONL)
    expected = confidences(cli(*command, *frames)[1])
    np.save(tmp_path / "all.npy", np.stack([qt.read_image(frame) for frame in frames]))
    (tmp_path / "all.csv").write_text("".join(f"frames/{frame.name},A\n" for frame in frames))
    paths = "".join(f"{frame}\r\n" for frame in frames)
    piped = subprocess.check_output(
        [sys.executable, "-m", "quarterturn", *command, "-"], input=paths, text=True
    )
    for output in (cli(*command, tmp_path / "all.npy")[1], cli(*command, tmp_path / "all.csv")[1], piped):
        assert [row["confidence"] for row in rows(output)] == expected


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_video_is_shown_as_its_metadata_says(unseen, tmp_path, turns, mirrored):
    stored = unseen.images[:3].repeat(2, axis=1).repeat(4, axis=2)
    write_video(tmp_path / "clip.mp4", stored, 90 * turns, mirrored)
    shown = np.rot90(stored, turns, (1, 2))[:, :, :: -1 if mirrored else 1]
    decoded = np.stack([pixels for _, pixels in read_frames(str(tmp_path / "clip.mp4"))])
    assert np.abs(decoded - shown.astype(int)).mean() < 4


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_a_video_that_was_cut_short_is_named(cli, model_file, unseen, tmp_path, suffix):
    clip = tmp_path / f"clip.{suffix}"
    write_video(clip, unseen.images[:100], movflags="faststart")
    command = ("predict", model_file, clip, "--method", "none", *JSONL)
    status, output, _ = cli(*command)
    assert (status, len(rows(output))) == (0, 100)
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    status, output, errors = cli(*command)
    assert status == 3 and clip.name in errors and 0 < len(rows(output)) < 100


def test_a_url_is_played_without_showing_its_password(cli, model_file, unseen, tmp_path):
    write_video(tmp_path / "live.ts", unseen.images[:6])
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        server.RequestHandlerClass.func.log_message = lambda *_: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urls = [
            f"http://me:secret@127.0.0.1:{server.server_port}/{name}?key=secret"
            for name in ("live.ts", "gone")
        ]
        status, output, errors = cli("predict", model_file, *urls, "--method", "none", "--every", 2, *JSONL)
        server.shutdown()
    assert [row["frame"] for row in rows(output)] == [0, 2, 4]
    assert status == 3 and "/gone" in errors and "secret" not in output + errors


def test_corrupt_writes_what_the_library_makes_and_never_into_its_input(cli, frames, tmp_path):
    Image.new("RGB", (50, 40)).save(frames[0].parent / "99.jpg")
    assert cli("corrupt", frames[0].parent, "--shifts", "fog", "--out", tmp_path / "out")[0] == 0
    copies = [qt.read_image(tmp_path / "out/fog/5" / frame.name) for frame in frames]
    assert np.array_equal(copies, qt.corrupt(frames, "fog"))
    assert qt.read_image(tmp_path / "out/fog/5/99.png").shape == (40, 50, 3)
    status, _, errors = cli("corrupt", tmp_path / "out/fog/5", "--shifts", "fog", "--out", tmp_path / "out")
    assert status == 2 and "overlap" in errors


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("predict nothing {data}", "no model at nothing"),
        ("predict {model} nothing.png", "no file or folder nothing.png"),
        ("predict {model} {data} --set views", "NAME=VALUE"),
        ("predict {model} {data} --set seed=1", "not a setting"),
        ("predict {model} {data} --format xml", "xml"),
        ("bench {model} {data}", "--out"),
        ("bench {model} {data} --out {out} --shifts smog", "unknown shift 'smog'"),
        ("bench {model} {data} --out {out} --severities 9", "from 1 to 5"),
        ("bench {model} nothing --out {out}", "no data at nothing"),
        ("train {data} --out {out} --set depth=9", "6n + 2"),
        ("train {data} --out {data}", "not a regular file"),
    ],
)
def test_a_mistake_is_one_line(cli, model_file, class_folders, tmp_path, arguments, cause):
    places = {"model": model_file, "data": class_folders, "out": tmp_path / "out"}
    status, output, errors = cli(*(word.format(**places) for word in arguments.split()))
    assert (status, output, errors.count("\n")) == (2, "", 1) and cause in errors


@pytest.mark.parametrize(
    ("arguments", "module", "extra", "package"),
    [
        ("predict timm:resnet18 {data}", "timm", "models", "torchvision"),
        ("predict {model} {video}", "av", "video", "av"),
        ("serve {model} --port 0", "fastapi", "serve", "uvicorn"),
        (
            "bench {model} {data} --shifts fog --cluster 127.0.0.1:1 --out {out}",
            "ray",
            "cluster",
            "ray[client]",
        ),
    ],
)
def test_a_missing_extra_is_one_line_with_a_command_that_needs_no_clone(
    cli, model_file, class_folders, tmp_path, monkeypatch, arguments, module, extra, package
):
    places = {
        "model": model_file,
        "data": class_folders,
        "out": tmp_path / "out",
        "video": tmp_path / "a.mp4",
    }
    places["video"].touch()
    monkeypatch.setitem(sys.modules, module, None)
    status, output, errors = cli(*(word.format(**places) for word in arguments.split()))
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert f"{extra!r} extra" in errors and f'"{package}>=' in errors.partition("pip install")[2]


def test_every_option_has_help():
    silent = [
        f"{name} {argument.name}"
        for name in app
        if not name.startswith("-")
        for argument in app[name].assemble_argument_collection(parse_docstring=True)
        if not argument.children and not argument.parameter.help
    ]
    assert not silent


def test_the_demo_trains_and_recovers_accuracy(tmp_path):
    results = demo(tmp_path, images=2400)
    assert results["cells"][0]["error"] < 20 and results["means"][1]["difference"] < 0
    assert qt.load(tmp_path / "letters.safetensors").rotation is not None


def test_predict_says_what_adaptation_is_doing(cli, model_file, unseen, tmp_path):
    np.save(tmp_path / "frames.npy", qt.corrupt(unseen.images[:64], "impulse_noise"))
    status, _, said = cli("predict", model_file, tmp_path / "frames.npy")
    assert status == 0 and ": adapting, shift " in said.splitlines()[0] and "auto changed" in said
    said = cli("predict", model_file, tmp_path / "frames.npy", "--set", "lr=0.5")[2]
    assert "the guard reset after image 32: " in said


def test_predict_gives_a_batch_method_whole_batches(cli, model, model_file, unseen, tmp_path):
    np.save(tmp_path / "frames.npy", unseen.images[:20])
    options = ["--method", "tent", "--set", "batch_size=3", "--set", "lr=0.02", "--format", "jsonl"]
    rows = map(json.loads, cli("predict", model_file, tmp_path / "frames.npy", *options)[1].splitlines())
    expected = qt.Adapter(model, "tent", batch_size=3, lr=0.02)(unseen.images[:20]).amax(1)
    assert np.allclose([row["confidence"] for row in rows], expected, atol=1e-5)
