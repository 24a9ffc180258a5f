import errno
import io
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import quarterturn as qt
from quarterturn.serve.access import listen, url_of
from quarterturn.serve.limits import Limits
from quarterturn.serve.server import serving
from quarterturn.workflows.rows import Rows


@contextmanager
def running(model, folder=None, token=None, choices=None, **limits):
    with (
        listen("127.0.0.1", 0, token) as listener,
        serving(model, choices or {}, "cpu", folder, Limits(**limits), token) as server,
        httpx.Client(base_url=url_of(listener), timeout=60, trust_env=False) as client,
    ):
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield client
        finally:
            client.close()
            server.should_exit = True
            thread.join()


def png(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return file.getvalue()


def form(images):
    return [("images", (f"{number}.png", png(image))) for number, image in enumerate(images)]


def send(client, name, images):
    return client.post(f"/v1/streams/{name}/predict", files=form(images))


def assert_same(rows, probabilities, model):
    assert [row["label"] for row in rows] == [model.classes[at] for at in probabilities.argmax(1)]
    assert [row["confidence"] for row in rows] == pytest.approx(probabilities.amax(1).tolist(), abs=1e-4)


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def noisy(unseen):
    return qt.corrupt(unseen.images[:60], "impulse_noise")


@pytest.fixture
def stalled(monkeypatch):
    """Holds back every answer until `go` is set."""
    entered, go, answer = threading.Event(), threading.Event(), Rows.answer
    monkeypatch.setattr(Rows, "answer", lambda *a: (entered.set(), go.wait(30), answer(*a))[-1])
    yield entered, go
    go.set()


def test_concurrent_streams_each_get_the_librarys_answers(model, unseen, noisy):
    streams = {
        "noise": noisy,
        "clean": unseen.images[:60],
        "faint": qt.corrupt(unseen.images[:60], "contrast"),
    }
    with running(model) as client, ThreadPoolExecutor() as pool:

        def play(name):
            parts = np.split(streams[name], [1, 8, 45])
            return [row for part in parts for row in send(client, name, part).json()["predictions"]]

        for name, rows in zip(streams, pool.map(play, streams), strict=True):
            assert_same(rows, qt.Adapter(model)(streams[name]), model)
            assert_same([row["unadapted"] for row in rows], qt.Adapter(model, "none")(streams[name]), model)
        listed = {each["name"]: each["activity"] for each in client.get("/v1/streams").json()["streams"]}
        assert (listed["noise"], listed["clean"]) == ("adapting", "watching")
        metrics = client.get("/metrics").text
        assert "quarterturn_images_total 180.0" in metrics and 'stream_shift{stream="noise"}' in metrics
        assert 'route="/v1/streams/{name}/predict",status="200"} 12.0' in metrics


def test_waiting_requests_keep_their_order_and_a_full_queue_is_refused(model, noisy, stalled):
    with running(model, max_queue=4) as client, ThreadPoolExecutor(4) as pool:
        answers = []
        for count, part in enumerate(np.split(noisy[:10], [1, 3, 6]), 1):
            answers.append(pool.submit(send, client, "a", part))
            until(lambda count=count: f"quarterturn_queue {count}.0" in client.get("/metrics").text)
            time.sleep(0.1)  # for its body
        refused = send(client, "a", noisy[:1])
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert client.get("/healthz").status_code == 200
        stalled[1].set()
        assert [each.result().json()["status"]["seen"] for each in answers] == [1, 3, 6, 10]


def test_a_body_the_stateless_route_reset_and_delete(model, noisy, tmp_path):
    with running(model, tmp_path) as client:
        (row,) = client.post("/v1/streams/a/predict?top=3", content=png(noisy[0])).json()["predictions"]
        assert row["source"] == "body" and len(row["top"]) == 3
        alone = client.post("/v1/predict", files=form(noisy[:3])).json()["predictions"]
        assert_same(alone, qt.Adapter(model, "auto-single")(noisy[:3]), model)
        send(client, "a", noisy[:30])
        assert client.get("/v1/streams/a").json()["seen"] == 31
        assert client.post("/v1/streams/a/reset").json()["seen"] == 0
        assert_same(send(client, "a", noisy[:20]).json()["predictions"], qt.Adapter(model)(noisy[:20]), model)
        assert client.delete("/v1/streams/a").status_code == 204
        assert {client.get("/v1/streams/a").status_code, client.delete("/v1/streams/a").status_code} == {404}
        assert "/v1/streams/{name}/predict" in client.get("/openapi.json").json()["paths"]
    assert not list(tmp_path.glob("*.state"))


def test_bad_requests_are_refused_by_name_and_change_nothing(model, noisy):
    limits = {"max_body": 50_000, "max_images": 10, "max_pixels": 2000, "max_loaded": 1}
    good, large, wide = png(noisy[0]), png(np.zeros((50, 50, 3), np.uint8)), np.zeros((40, 50, 3), np.uint8)
    cases = [
        (400, "empty", {"content": b""}),
        (400, "not an image", {"content": b"%!PS"}),
        (400, "cut.png", {"files": [*form(noisy[:2]), ("images", ("cut.png", good[:200]))]}),
        (400, "file name", {"files": {"images": (None, "text")}}),
        (
            400,
            "cut short",
            {"content": b"--b\r\n", "headers": {"content-type": "multipart/form-data; boundary=b"}},
        ),
        (400, "10", {"files": form(noisy[:11])}),
        (400, "top", {"content": good, "params": {"top": "many"}}),
        (400, "top", {"content": good, "params": {"top": 99}}),
        (413, "2,000 pixels", {"content": large}),
        (413, "together", {"files": form([wide] * 9)}),
        (413, "50,000 bytes", {"content": bytes(50_001)}),
    ]
    with running(model, **limits) as client:
        for status, cause, request in [*cases, (413, "bytes", {"content": iter([bytes(30_000)] * 2)})]:
            answer = client.post("/v1/streams/a/predict", **request)
            assert answer.status_code == status and cause in answer.json()["detail"], cause
        assert {send(client, name, noisy[:1]).status_code for name in ("x" * 65, "caf%E9")} == {400}
        assert client.get("/v1/streams").json() == {"streams": []}
        assert [send(client, name, noisy[:1]).status_code for name in "aba"] == [200, 429, 200]


def test_a_body_that_never_arrives_gives_up_its_place(model, noisy):
    with running(model, upload_seconds=0.2, max_queue=1) as client:
        with socket.create_connection((client.base_url.host, client.base_url.port), 30) as slow:
            slow.sendall(b"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\nabc")
            assert slow.recv(100).startswith(b"HTTP/1.1 408")
        assert client.post("/v1/predict", content=png(noisy[0])).status_code == 200


def test_streams_leave_memory_come_back_and_outlive_the_server(model, noisy, tmp_path):
    names, folder = ["%2E%2E", "A", "a", "C:%5Cnul%20é"], tmp_path / "states"
    rows = {name: [] for name in names}
    for parts in (np.split(noisy[:30], 2), [noisy[30:45]]):
        with running(model, folder, max_loaded=2, idle_seconds=0.2) as client:
            for part in parts:
                for name in names:
                    rows[name] += send(client, name, part).json()["predictions"]
            until(lambda: not any(s["in_memory"] for s in client.get("/v1/streams").json()["streams"]))
    for each in rows.values():
        assert_same(each, qt.Adapter(model)(noisy[:45]), model)
    assert list(tmp_path.iterdir()) == [folder] and len(list(folder.glob("*.state"))) == 4


@pytest.mark.parametrize("fault", ["damaged", "method"])
def test_a_state_that_cannot_be_used_is_named_and_kept(model, noisy, tmp_path, fault):
    with running(model, tmp_path, choices={"method": "tent"} if fault == "method" else {}) as client:
        send(client, "a", noisy[:20])
    (file,) = tmp_path.glob("*.state")
    content = file.read_bytes()[: -9 if fault == "damaged" else None]
    file.write_bytes(content)
    with running(model, tmp_path) as client:
        for answer in (send(client, "a", noisy[:1]), client.get("/v1/streams/a")):
            assert answer.status_code == 409 and fault in answer.json()["detail"]
        assert send(client, "b", noisy[:1]).status_code == 200 and file.read_bytes() == content
        client.post("/v1/streams/a/reset")
        assert send(client, "a", noisy[:1]).json()["status"]["seen"] == 1
    assert [each.read_bytes() for each in tmp_path.glob("*.unusable")] == [content]


def test_streams_get_the_servers_options(model, noisy, tmp_path):
    with running(model, tmp_path, choices={"precision": "float32", "seed": 3, "views": 4}) as client:
        send(client, "a", noisy[:1])
    adapter = qt.Adapter.resume(*tmp_path.glob("*.state"), model)
    assert (adapter.backend.precision, adapter.seed, adapter.method.views) == ("float32", 3, 4)


def test_a_full_disk_is_reported_and_loses_nothing(model, noisy, tmp_path):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    disk = pytest.MonkeyPatch()
    with pytest.raises(qt.InputError, match="No space left"):  # noqa: SIM117
        with disk.context() as disk, running(model, tmp_path, save_seconds=0.1, max_loaded=1) as client:
            send(client, "a", noisy[:10])
            until(lambda: list(tmp_path.glob("*.state")))
            disk.setattr("os.fsync", full)
            send(client, "a", noisy[10:20])
            until(lambda: client.get("/readyz").status_code == 503)
            assert "No space left" in client.get("/v1/streams/a").json()["save_error"]
            assert "No space left" in send(client, "b", noisy[:1]).json()["detail"]
            disk.undo()
            until(lambda: client.get("/readyz").status_code == 200)
            disk.setattr("os.fsync", full)
            assert send(client, "a", noisy[20:25]).json()["status"]["seen"] == 25
    (file,) = tmp_path.glob("*.state")
    assert qt.Adapter.resume(file, model).seen == 20 and not list(tmp_path.glob(".*"))


def test_access(model, model_file, noisy, cli, tmp_path):
    status, _, error = cli("serve", model_file, "--host", "0.0.0.0")
    assert status == 2 and "needs a token" in error
    with running(model, tmp_path) as client:
        for headers in ({"host": "example.com"}, {"origin": "http://example.com"}):
            assert (
                client.post("/v1/streams/a/predict", content=png(noisy[0]), headers=headers).status_code
                == 403
            )
        assert "cannot listen" in cli("serve", model_file, "--port", client.base_url.port)[2]
        assert "another server" in cli("serve", model_file, "--port", 0, "--state-dir", tmp_path)[2]
    with running(model, token="secret") as client:
        for path, methods in client.get("/openapi.json").json()["paths"].items():
            for method in methods:
                answer = client.request(method, path, headers={"authorization": "Bearer wrong"})
                assert answer.status_code == (200 if path in ("/healthz", "/readyz") else 401)
        assert client.get("/v1/streams", headers={"authorization": "Bearer secret"}).status_code == 200


def test_the_command_survives_a_kill_and_saves_on_a_stop(model, model_file, noisy, tmp_path):
    command = [
        sys.executable,
        "-m",
        "quarterturn",
        "serve",
        model_file,
        "--port",
        "0",
        "--state-dir",
        tmp_path,
    ]
    rows = []
    for part, seconds, stop in ((noisy[:20], "0.1", signal.SIGKILL), (noisy[20:40], "600", signal.SIGTERM)):
        with subprocess.Popen(
            [*command, "--save-seconds", seconds], stderr=subprocess.PIPE, text=True
        ) as server:
            try:
                url = server.stderr.readline().split()[-1]
                with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                    rows += send(client, "a", part).json()["predictions"]
                until(lambda: list(tmp_path.glob("*.state")))
            finally:
                server.send_signal(stop)
    assert server.returncode == 0 and qt.Adapter.resume(*tmp_path.glob("*.state"), model).seen == 40
    assert_same(rows, qt.Adapter(model)(noisy[:40]), model)


@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium on PATH")
def test_the_page_in_a_browser(model, unseen):
    hostile, images = "<img src=x onerror=document.title=1>", unseen.images[:12]
    files = [{"name": hostile, "mimeType": "image/png", "buffer": png(image)} for image in images]
    with running(model, token="secret") as client, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(str(client.base_url))
        page.select_option("#shift", "impulse_noise")
        page.set_input_files("#files", files[:1])
        expect(page.locator("#problem")).to_contain_text("token")
        page.fill("#token", "secret")
        page.set_input_files("#files", files)
        expect(page.locator("#status")).to_contain_text("after 12 pictures: adapting", timeout=60_000)
        sent = [qt.corrupt(image, "impulse_noise", seed=seed)[0] for seed, image in enumerate(images, 1)]
        for kind, method in ((".adapted", "auto"), (".unadapted", "none")):
            shown = [text.split()[-2] for text in page.locator(kind).all_inner_texts()[::-1]]
            assert shown == [model.classes[at] for at in qt.Adapter(model, method)(sent).argmax(1)]
        assert hostile in page.inner_text("#answers") and page.title() == "quarterturn"
        page.set_viewport_size({"width": 360, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        page.click("#reset")
        expect(page.locator("#status")).to_contain_text("after 0 pictures")
        drop = """bytes => { const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], "dropped.png"));
            document.dispatchEvent(new DragEvent("drop", { dataTransfer })); }"""
        page.evaluate(drop, list(png(images[0])))
        expect(page.locator("#answers")).to_contain_text("dropped.png")
