import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

import quarterturn as qt

PICTURE = np.kron(np.random.default_rng(0).integers(40, 216, (2, 3, 3)), np.ones((16, 16, 1))).astype(
    np.uint8
)


def png(width, height, depth, colour_type, rows=b"", **chunks):
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows, 1), "IEND": b""}
    named = [name.encode() + body for name, body in parts.items()]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in named
    )


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
@pytest.mark.parametrize(
    ("orientation", "turns", "mirrored"),
    [(1, 0, 0), (2, 0, 1), (3, 2, 0), (4, 2, 1), (5, 1, 1), (6, 1, 0), (7, 3, 1), (8, 3, 0)],
)
def test_all_eight_orientations_load_upright(tmp_path, suffix, orientation, turns, mirrored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = np.rot90(PICTURE[:, ::-1] if mirrored else PICTURE, turns)
    Image.fromarray(stored).save(tmp_path / f"a.{suffix}", exif=exif)
    assert np.abs(qt.read_image(tmp_path / f"a.{suffix}") - PICTURE.astype(int)).mean() < 6


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("CMYK", "jpg"), ("CMYK", "tif"), ("LAB", "tif"), ("P", "gif"), ("RGB", "avif"), ("RGB", "bmp")],
)
def test_colour_modes_show_the_same_picture(tmp_path, mode, suffix):
    Image.fromarray(PICTURE).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / f"a.{suffix}")
    assert np.abs(qt.read_image(tmp_path / f"a.{suffix}") - PICTURE.astype(int)).mean() < 6


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_sixteen_bit_grey_keeps_its_shades(tmp_path, suffix):
    Image.fromarray(PICTURE[..., 0].astype(np.uint16) * 257).save(tmp_path / f"a.{suffix}")
    assert np.array_equal(qt.read_image(tmp_path / f"a.{suffix}"), PICTURE[..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("content", "shades"),
    [
        (png(2, 1, 8, 6, bytes([0, 9, 9, 9, 0, 0, 0, 0, 128])), [255, 127]),
        (png(2, 1, 8, 4, bytes([0, 9, 0, 9, 255])), [255, 9]),
        (png(2, 1, 8, 3, bytes([0, 0, 1]), PLTE=bytes([9] * 6), tRNS=b"\0"), [255, 9]),
        (png(2, 1, 4, 0, bytes([0, 0x21]), tRNS=b"\0\2"), [255, 17]),
        (png(2, 1, 16, 0, bytes([0, 1, 2, 9, 9]), tRNS=b"\1\2"), [255, 9]),
        (png(2, 1, 16, 2, bytes([0, *[1, 2] * 3, *[2, 2] * 3]), tRNS=b"\1\2" * 3), [255, 2]),
    ],
    ids=["alpha", "grey alpha", "palette", "4-bit key", "16-bit key", "48-bit key"],
)
def test_transparency_shows_white(tmp_path, content, shades):
    (tmp_path / "a.png").write_bytes(content)
    assert qt.read_image(tmp_path / "a.png")[0].tolist() == [[shade] * 3 for shade in shades]


def test_a_colour_profile_is_applied_and_a_damaged_one_ignored(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"tmp!").replace(b"bXYZ", b"rXYZ").replace(b"tmp!", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    Image.fromarray(PICTURE).save(tmp_path / "bgr.png", icc_profile=swapped)
    Image.fromarray(PICTURE).save(tmp_path / "damaged.png", icc_profile=b"nonsense")
    assert np.abs(qt.read_image(tmp_path / "bgr.png") - PICTURE[..., ::-1].astype(int)).max() <= 2
    assert np.array_equal(qt.read_image(tmp_path / "damaged.png"), PICTURE)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"words", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (png(99, 99, 8, 0, bytes(100 * 99))[:-40], "truncated"),
        (png(20_000, 20_000, 8, 0), "over the limit of 250,000,000"),
    ],
    ids=["empty", "text", "PostScript", "truncated", "huge"],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, cause):
    (tmp_path / "bad.png").write_bytes(content)
    with pytest.raises(qt.InputError, match=f"bad.png: .*{cause}"):
        qt.read_image(tmp_path / "bad.png")


@pytest.mark.filterwarnings("error")
def test_pillows_lower_limit_neither_applies_nor_changes(tmp_path, monkeypatch):
    Image.fromarray(PICTURE).save(tmp_path / "a.tif", compression="tiff_lzw")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert np.array_equal(qt.read_image(tmp_path / "a.tif"), PICTURE)
    assert Image.MAX_IMAGE_PIXELS == 100
