import hashlib
import os
import pickle
import tarfile
import threading
import warnings
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import av
import numpy as np
import pytest

import quarterturn as qt
from quarterturn.data.atomic import replacing
from quarterturn.data.catalog import open_benchmark, open_data
from quarterturn.data.cifar import LAYOUTS
from quarterturn.data.downloads import Download
from quarterturn.data.prefetch import prefetch
from quarterturn.data.video import public_name, read_frames

IMAGES = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
PLANES, LABELS, NAMES = IMAGES.transpose(0, 3, 1, 2).reshape(4, -1), [2, 0, 1, 2], ["ant", "bee", "cat"]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("QUARTERTURN_DATA", str(tmp_path / "root"))
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


def write_cifar(root, layout):
    folder, fine = root / layout.folder, "fine_" if layout.dataset == "cifar100" else ""
    folder.mkdir()
    for name in (*layout.train, layout.test):
        if name.endswith(".bin"):
            np.column_stack([*[[9] * 4] * bool(fine), LABELS, PLANES]).astype(np.uint8).tofile(folder / name)
        else:
            (folder / name).write_bytes(pickle.dumps({"data": PLANES, f"{fine}labels": LABELS}, protocol=2))
    names = pickle.dumps({f"{fine}label_names": NAMES}, protocol=2)
    (folder / layout.names).write_bytes(b"ant\nbee\ncat\n\n" if layout.names.endswith(".txt") else names)
    return folder


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.folder)
def test_every_cifar_layout_reads_by_name_and_by_path(root, layout):
    folder = write_cifar(root, layout)
    for data in (layout.dataset, folder, root):
        test = open_data(data, "test")
        assert np.array_equal(test.images, IMAGES)
        assert (test.labels.tolist(), list(test.classes)) == (LABELS, NAMES)
    assert len(open_data(layout.dataset, "train")) == (20 if layout.dataset == "cifar10" else 4)


def test_a_cifar_pickle_cannot_run_code(root):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(root / "sprung"),)

    (write_cifar(root, LAYOUTS[1]) / "test_batch").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(qt.InputError, match="could run code"):
        open_data("cifar10", "test")
    assert not (root / "sprung").exists()


def test_a_truncated_cifar_file_is_refused(root):
    os.truncate(write_cifar(root, LAYOUTS[0]) / "test_batch.bin", 5000)
    with pytest.raises(qt.InputError, match=r"test_batch\.bin ends in the middle"):
        open_data("cifar10", "test")


def test_released_cifar_files_are_found_and_cut_by_severity(root):
    write_cifar(root, LAYOUTS[0])
    assert not open_benchmark("cifar10").released
    (root / "CIFAR-10-C").mkdir()
    np.save(root / "CIFAR-10-C/fog.npy", np.concatenate([IMAGES // level for level in range(1, 6)]))
    np.save(root / "CIFAR-10-C/labels.npy", np.uint8(LABELS * 5))
    for data in ("cifar10", "cifar10-c", root / "CIFAR-10-C"):
        third = open_benchmark(data).released["fog", 3]()
        assert np.array_equal(third.images, IMAGES // 3) and third.labels.tolist() == LABELS


def test_cifar_10_1_is_known_to_be_sorted(root):
    (root / "CIFAR-10.1").mkdir()
    np.save(root / "CIFAR-10.1/cifar10.1_v6_data.npy", IMAGES)
    np.save(root / "CIFAR-10.1/cifar10.1_v6_labels.npy", np.int32(LABELS))
    data = open_data("cifar10.1", "test")
    assert (data.labels.tolist(), data.classes[0], data.shuffled) == (LABELS, "airplane", False)


def test_an_array_of_objects_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(qt.InputError, match=r"a\.npy"):
        open_data(tmp_path / "a.npy", "test")


def test_a_download_is_checked_and_unpacked(root, tmp_path):
    with tarfile.open(tmp_path / "set.tar.gz", "w:gz") as archive:
        archive.add(write_cifar(tmp_path, LAYOUTS[0]), "set")
    checksum = hashlib.sha256((tmp_path / "set.tar.gz").read_bytes()).hexdigest()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/set.tar.gz"
        with pytest.raises(qt.InputError, match="does not match"):
            Download("set", url, "sha256:" + "0" * 64).fetch()
        assert not list(root.iterdir())
        folder = Download("set", url, f"sha256:{checksum}").fetch()
        server.shutdown()
    assert list(root.iterdir()) == [folder] and len(open_data(folder, "test")) == 4


def test_a_data_folder_that_cannot_be_written_is_named(root):
    root.mkdir(exist_ok=True)
    (root / "frost").touch()
    with pytest.raises(qt.InputError, match="set QUARTERTURN_DATA"):
        Download("frost/1.png", "http://127.0.0.1/1.png", "sha256:").fetch()


def test_classes_match_by_name_whatever_else_is_in_the_folder(class_folders, model, unseen):
    (class_folders / ".ipynb_checkpoints").mkdir()
    (class_folders / ".ipynb_checkpoints/0.png").write_bytes(b"")
    (class_folders / "0 empty").mkdir()
    (class_folders / "Y/._1.png").write_bytes(b"")
    (class_folders / "Y/loop").symlink_to(class_folders)
    (class_folders / "T").rename(class_folders / ".T")
    data = open_data(class_folders, "test").for_classes(model.classes)
    assert data.labels.tolist() == [unseen.labels[int(path.stem)] for path in data.images]
    assert len(data) == (unseen.labels[:24] != model.classes.index("T")).sum()
    (class_folders / ".T").rename(class_folders / "tea")
    with pytest.raises(qt.InputError, match="the model lacks: tea"):
        open_data(class_folders, "test").for_classes(model.classes)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("path,label\na/1.jpg,café\nb c/2.png,dog\n", "utf-8"),
        ("path,label\r\na/1.jpg,café\r\nb c/2.png,dog\r\n,\r\n", "utf-8-sig"),
        ("Path;Label;\r\na\\1.jpg;café;\r\nb c\\2.png;dog;\r\n", "cp1252"),
        ("file\tclass\r\na/1.jpg\tcafé\r\nb c/2.png\tdog", "utf-16"),
        ("a/1.jpg, café \rb c/2.png, dog\r", "utf-8"),
        (
            'sep=;\nMy labels, 2024;;\n;;\n"label";"note";"image"\ncafé;"x;\ny";a/1.jpg\n\ndog;;b c/2.png',
            "utf-8",
        ),
        (",filename,label\n0,a/1.jpg,cafe\u0301\n1,b c/2.png,dog\n", "utf-8"),
    ],
)
def test_a_label_table_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
    data = open_data(tmp_path / "labels.csv", "test")
    assert data.images == [tmp_path / "a/1.jpg", tmp_path / "b c/2.png"]
    assert [data.classes[label] for label in data.labels] == ["café", "dog"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("path,label\n1.jpg,a\n2.jpg,\n", "line 3"), ("1.jpg,a,b\n", "several columns"), ("", "no image files")],
)
def test_an_unclear_label_table_is_refused(tmp_path, text, cause):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(qt.InputError, match=cause):
        open_data(tmp_path / "labels.csv", "test")


def test_prefetch_keeps_order_and_stays_a_bounded_way_ahead():
    taken, results = [], []

    def jobs():
        for number in range(200):
            taken.append(number)
            yield partial(int, number)
        raise KeyError

    with pytest.raises(KeyError):
        for batch in prefetch(jobs(), 8):
            results += batch
            assert len(batch) <= 8 and len(taken) <= len(results) + 9
    assert results == list(range(200))


def test_prefetch_answers_a_live_source_before_its_next_frame():
    answered = threading.Event()

    def jobs():
        yield partial(int, 1)
        yield partial(bool, answered.wait(20))

    batches = prefetch(jobs(), 8)
    assert next(batches) == [1]
    answered.set()
    assert list(batches) == [[True]]


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match=r"No space.*file"), replacing(tmp_path / "file") as file:
        file.write(b"new")
        raise OSError(28, "No space left on device")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("label", ["猫", "µm°"])
def test_utf_8_is_never_taken_for_another_encoding(tmp_path, label):
    (tmp_path / "labels.csv").write_bytes("".join(f"{n}.jpg,{label}\n" for n in range(200)).encode())
    assert open_data(tmp_path / "labels.csv", "test").classes == (label,)


def test_a_table_loses_no_row_and_invents_no_label(tmp_path):
    (tmp_path / "odd.csv").write_text("path,label\nIMG_1,a\n2.jpg,b\n")
    (tmp_path / "ids.csv").write_text("id,path\n7,1.jpg\n")
    assert len(open_data(tmp_path / "odd.csv", "test")) == 2
    assert open_data(tmp_path / "ids.csv", "test").labels is None


def test_integer_labels_match_classes_that_are_named_by_numbers():
    data = qt.ImageSet("digits", IMAGES, np.array([2, 10, 1, 2]))
    assert data.for_classes(["01", "10", "2"]).labels.tolist() == [2, 1, 0, 2]


def test_split_folders_are_not_classes(tmp_path):
    for file in ("Training/a/1.png", "Test/b/1.png"):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch()
    assert [open_data(tmp_path, split).classes for split in ("train", "test")] == [("a",), ("b",)]


def test_labels_beside_an_array_do_not_matter_where_none_are_wanted(tmp_path):
    np.save(tmp_path / "shifted.npy", IMAGES)
    np.save(tmp_path / "labels.npy", np.arange(9))
    assert open_data(tmp_path / "shifted.npy", "test", labelled=False).labels is None


def test_unlabelled_pictures_can_be_shifted_for_training():
    data, options = qt.ImageSet("four", IMAGES, np.array(LABELS)), {"epochs": 1, "depth": 8}
    given = qt.train(data, unlabelled=qt.ImageSet("", qt.corrupt(IMAGES, "contrast")), **options)
    shifted = qt.train(data, unlabelled=qt.ImageSet("", IMAGES), unlabelled_shift="contrast", **options)
    assert shifted.digest() == given.digest()


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("rtsp://me:p@ss/word@camera:554/live?key=secret#part", "rtsp://camera:554/live"),
        ("http://camera/video?user=me@home&key=secret", "http://..."),
        ("http://me:secret?@camera/video", "http://..."),
        ("http://[::1/video", "http://[::1/video"),
    ],
)
def test_a_url_is_named_without_its_login_or_query(url, name):
    assert public_name(url) == name


@pytest.fixture
def clip(tmp_path):
    with av.open(str(tmp_path / "clip.avi"), "w") as container:
        stream = container.add_stream("mpeg4", 10, height=32, width=32)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(IMAGES[0], format="rgb24")))
        container.mux(stream.encode())
    return tmp_path / "clip.avi"


def test_reading_a_video_uses_nothing_deprecated(clip):
    with warnings.catch_warnings(action="error"):
        assert len(list(read_frames(str(clip)))) == 1


def test_a_video_in_an_unknown_codec_is_named(clip):
    # Without its start codes too, or FFmpeg would recognise the codec from the frames.
    clip.write_bytes(clip.read_bytes().replace(b"FMP4", b"ZZZZ").replace(b"\0\0\1", b"\7\7\7"))
    with pytest.raises(qt.InputError, match=r"clip\.avi: FFmpeg has no decoder"):
        list(read_frames(str(clip)))
