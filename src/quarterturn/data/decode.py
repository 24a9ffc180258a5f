"""Image files to the pixels that a viewer shows."""

import io
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps
from PIL.PngImagePlugin import PngImageFile

from quarterturn.data.atomic import PathLike
from quarterturn.errors import UnreadableInput

MAX_PIXELS = 250_000_000
IMAGE_SUFFIXES = frozenset({
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".tif",
    ".tiff", ".gif", ".bmp", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2",
})  # fmt: skip
# Named, because Pillow's full list includes PostScript, which is a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP", "PPM", "JPEG2000")
_pillow_limit = threading.Lock()


def read_image(path: PathLike) -> np.ndarray:
    """uint8 (H, W, 3): upright, in sRGB, with transparency over white; an animation's first frame.

    >>> read_image("photo.jpg").shape
    (3000, 4000, 3)
    """
    with _blaming(path), Path(path).open("rb") as file:
        return _decode(file)


def decode_image(file: io.BytesIO, name: str) -> np.ndarray:
    """`read_image`, for a file in memory."""
    with _blaming(name):
        return _decode(file)


def count_pixels(file: io.BytesIO, name: str) -> int:
    """From the header alone."""
    with _blaming(name):
        return math.prod(_open(file)[0].size)


def _open(file: io.BufferedReader | io.BytesIO) -> tuple[Image.Image, int | None]:
    """The undecoded picture, and Pillow's own limit on pixels."""
    with _without_pillow_limit() as pillow_limit:
        try:
            return Image.open(file, formats=_FORMATS), pillow_limit
        except Image.UnidentifiedImageError:
            empty = not file.seek(0, io.SEEK_END)
            raise ValueError(
                "the file is empty" if empty else f"not an image in any of {', '.join(_FORMATS)}"
            ) from None


def _decode(file: io.BufferedReader | io.BytesIO) -> np.ndarray:
    picture, pillow_limit = _open(file)
    require_within_limit(picture.width, picture.height)
    # Some decoders check Pillow's limit again. Large pictures thereby also take turns.
    large = picture.width * picture.height > (pillow_limit or MAX_PIXELS)
    with _without_pillow_limit() if large else nullcontext():
        return as_shown(picture)


@contextmanager
def _blaming(name: PathLike) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # decoders raise many types on damaged data
        raise UnreadableInput(f"{name}: {getattr(error, 'strerror', None) or error}") from error


def require_within_limit(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnreadableInput(f"{width}x{height} is over the limit of {MAX_PIXELS:,} pixels; shrink it")


@contextmanager
def _without_pillow_limit() -> Iterator[int | None]:
    """Pillow's own limit refuses a 200-megapixel phone photo, and can only be set globally."""
    with _pillow_limit:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield limit
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def as_shown(picture: Image.Image) -> np.ndarray:
    stored_as = picture.tile[0].args if isinstance(picture, PngImageFile) and picture.tile else None
    picture = ImageOps.exif_transpose(picture)
    # Pillow brings a PNG's pixels to 8 bits but leaves its transparent colour as it was stored.
    if (key := picture.info.get("transparency")) is not None:
        if stored_as == "RGB;16B":
            picture.info["transparency"] = tuple(value >> 8 for value in key)
        elif stored_as in ("L;2", "L;4") and key < 16:
            picture.info["transparency"] = key * (85 if stored_as == "L;2" else 17)
    profile = picture.info.get("icc_profile")
    if picture.mode.startswith(("I", "F")):
        picture = _eight_bit_grey(picture)
    alpha = picture.convert("RGBA").getchannel("A") if picture.has_transparency_data else None
    if picture.mode not in ("RGB", "L", "CMYK", "LAB"):
        picture = picture.convert("RGBA").convert("L" if picture.mode in ("1", "LA") else "RGB")
    if profile and (transform := _to_srgb(profile, picture.mode)):
        picture = transform.apply(picture)
    if picture.mode != "RGB":
        picture = picture.convert("RGB")
    if alpha is not None:
        picture = Image.composite(picture, Image.new("RGB", picture.size, "white"), alpha)
    return np.array(picture)


def _eight_bit_grey(picture: Image.Image) -> Image.Image:
    values = np.asarray(picture)
    scaled = np.nan_to_num(values) * np.float32(255 if picture.mode == "F" else 1 / 257)
    grey = Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))
    if "transparency" in picture.info:
        grey.putalpha(Image.fromarray(values != picture.info["transparency"]))
    return grey


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where nothing is to be done: viewers too ignore a profile that does not fit its image."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(source).startswith("sRGB"):
            return None
        target = ImageCms.createProfile("sRGB")
        # Without its one-pixel cache, a transform can be shared between threads.
        return ImageCms.buildTransform(source, target, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except (OSError, ImageCms.PyCMSError):
        return None
