"""The benchmark of Hendrycks and Dietterich (ICLR 2019): its 19 corruptions and their parameters."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from quarterturn.data.pixels import SMALL_SIDE, Images, each_image
from quarterturn.data.prefetch import DECODERS
from quarterturn.errors import InputError, look_up, require_choice
from quarterturn.settings import require_integer, require_seed
from quarterturn.shifts import blur, digital, noise, weather

# Batches of this many pixels keep the float intermediates in cache.
_BATCH_PIXELS = 1 << 15


@dataclass(frozen=True)
class Corruption:
    """`small` and `large` hold the arguments of `apply` for each severity, at 32 and at 224 px."""

    group: str
    apply: Callable[..., np.ndarray]
    small: Sequence[float | tuple[float, ...]]
    large: Sequence[float | tuple[float, ...]]


def _times(scale: int, *rows: tuple[float, ...]) -> list[tuple[float, ...]]:
    return [tuple(scale * value for value in row) for row in rows]


# fmt: off
_TABLE = (
    Corruption("noise", noise.gaussian_noise, [.04, .06, .08, .09, .10], [.08, .12, .18, .26, .38]),
    Corruption("noise", noise.shot_noise, [500, 250, 100, 75, 50], [60, 25, 12, 5, 3]),
    Corruption("noise", noise.impulse_noise, [.01, .02, .03, .05, .07], [.03, .06, .09, .17, .27]),
    Corruption("blur", blur.defocus_blur,
        [(.3, .4), (.4, .5), (.5, .6), (1, .2), (1.5, .1)],
        [(3, .1), (4, .5), (6, .5), (8, .5), (10, .5)]),
    Corruption("blur", blur.glass_blur,
        [(.05, 1, 1), (.25, 1, 1), (.4, 1, 1), (.25, 1, 2), (.4, 1, 2)],
        [(.7, 1, 2), (.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)]),
    Corruption("blur", blur.motion_blur,
        [(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)],
        [(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)]),
    Corruption("blur", blur.zoom_blur,
        [(.01, 7), (.01, 12), (.01, 16), (.01, 21), (.01, 26)],
        [(.01, 12), (.01, 16), (.02, 11), (.02, 13), (.03, 11)]),
    Corruption("weather", weather.snow,
        [(.1, .2, 1, .6, 8, 3, .95), (.1, .2, 1, .5, 10, 4, .9), (.15, .3, 1.75, .55, 10, 4, .9),
         (.25, .3, 2.25, .6, 12, 6, .85), (.3, .3, 1.25, .65, 14, 12, .8)],
        [(.1, .3, 3, .5, 10, 4, .8), (.2, .3, 2, .5, 12, 4, .7), (.55, .3, 4, .9, 12, 8, .7),
         (.55, .3, 4.5, .85, 12, 8, .65), (.55, .3, 2.5, .85, 12, 12, .55)]),
    Corruption("weather", weather.frost,
        [(1, .2, .2), (1, .3, .2), (.9, .4, .2), (.85, .4, .2), (.75, .45, .2)],
        [(1, .4, 1), (.8, .6, 1), (.7, .7, 1), (.65, .7, 1), (.6, .75, 1)]),
    Corruption("weather", weather.fog,
        [(.2, 3), (.5, 3), (.75, 2.5), (1, 2), (1.5, 1.75)],
        [(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)]),
    Corruption("weather", digital.brightness, [.05, .1, .15, .2, .3], [.1, .2, .3, .4, .5]),
    Corruption("digital", digital.contrast, [.75, .5, .4, .3, .15], [.4, .3, .2, .1, .05]),
    Corruption("digital", digital.elastic_transform,
        _times(32, (0, 0, .08), (.05, .2, .07), (.08, .06, .06), (.1, .04, .05), (.1, .03, .03)),
        # 244, not 224: the released files were made with that slip.
        _times(244, (2, .7, .1), (2, .08, .2), (.05, .01, .02), (.07, .01, .02), (.12, .01, .02))),
    Corruption("digital", digital.pixelate, [.95, .9, .85, .75, .65], [.6, .5, .4, .3, .25]),
    Corruption("digital", digital.jpeg_compression, [80, 65, 58, 50, 40], [25, 18, 15, 10, 7]),
    Corruption("extra", noise.speckle_noise, [.06, .1, .12, .16, .2], [.15, .2, .35, .45, .6]),
    Corruption("extra", blur.gaussian_blur, [.4, .6, .7, .8, 1], [1, 2, 3, 4, 6]),
    Corruption("extra", weather.spatter,
        [(.62, .1, .7, .7, .5, False), (.65, .1, .8, .7, .5, False), (.65, .3, 1, .69, .5, False),
         (.65, .1, .7, .69, .6, True), (.65, .1, .5, .68, .6, True)],
        [(.65, .3, 4, .69, .6, False), (.65, .3, 3, .68, .6, False), (.65, .3, 2, .68, .5, False),
         (.65, .3, 1, .65, 1.5, True), (.67, .4, 1, .65, 1.5, True)]),
    Corruption("extra", digital.saturate,
        [(.3, 0), (.1, 0), (1.5, 0), (2, .1), (2.5, .2)],
        [(.3, 0), (.1, 0), (2, 0), (5, .1), (20, .2)]),
)
# fmt: on
CORRUPTIONS = {corruption.apply.__name__: corruption for corruption in _TABLE}
REPORTED = tuple(name for name, corruption in CORRUPTIONS.items() if corruption.group != "extra")
EXTRA = tuple(name for name in CORRUPTIONS if name not in REPORTED)
CLEAN = "clean"


def expand_shifts(names: Iterable[str], others: Iterable[str] = ()) -> list[str]:
    """Spell out "all" (the 15 reported) and "extra" (the 4 for tuning); `others` are valid too."""
    table = {"all": REPORTED, "extra": EXTRA} | {name: (name,) for name in (*CORRUPTIONS, *others)}
    return list(dict.fromkeys(shift for name in names for shift in look_up("shift", name, table)))


def corrupt(
    images: Images,
    name: str,
    severity: int = 5,
    seed: int = 0,
    *,
    indices: Sequence[int] | np.ndarray | None = None,
    parameters: int | None = None,
) -> np.ndarray:
    """Corrupted copies of pictures of one size, as uint8 (N, H, W, 3).

    A picture's randomness comes from the seed, the name, the severity and its index alone;
    `indices` default to 0, 1, 2, ... `parameters` is 32 or 224, by default whichever suits the size.

    >>> foggy = corrupt(images, "fog", severity=5, seed=0)
    """
    corruption = look_up("corruption", name, CORRUPTIONS)
    require_integer("severity", severity, 1, 5)
    require_seed(seed)
    require_choice("parameters", parameters, (None, 32, 224))
    pictures = list(each_image(images))
    if len(shapes := {picture.shape for picture in pictures}) > 1:
        raise InputError(f"the images have {len(shapes)} different sizes; corrupt one size a call")
    numbers = range(len(pictures)) if indices is None else indices
    if len(numbers) != len(pictures):
        raise InputError(f"there are {len(pictures)} images but {len(numbers)} indices")
    if min(numbers, default=0) < 0:
        raise InputError(f"indices count from 0, so {min(numbers)} will not do")
    if not pictures:
        return np.empty((0, *(np.shape(images)[1:3] or (0, 0)), 3), np.uint8)
    height, width, _ = pictures[0].shape
    small = min(height, width) <= SMALL_SIDE if parameters is None else parameters == 32
    row = (corruption.small if small else corruption.large)[severity - 1]
    arguments = row if isinstance(row, tuple) else (row,)
    key = [zlib.crc32(name.encode()), severity]
    out = np.empty((len(pictures), height, width, 3), np.uint8)
    batch = max(_BATCH_PIXELS // (height * width), 1)

    def fill(start: int) -> None:
        part = slice(start, start + batch)
        rngs = [np.random.default_rng([*key, number, seed]) for number in numbers[part]]
        out[part] = corruption.apply(np.array(pictures[part], order="C"), rngs, *arguments)

    starts = range(0, len(pictures), batch)
    # Threads gain only on large noise, which spends its time drawing numbers without the GIL.
    if corruption.group != "noise" or batch > 1 or len(starts) == 1:
        list(map(fill, starts))
    else:
        with ThreadPoolExecutor(DECODERS) as pool:
            list(pool.map(fill, starts))
    return out


def require_ready(name: str, severity: int, seed: int = 0) -> None:
    """Check the arguments and fetch what the corruption needs, so that a long job cannot fail on them."""
    corrupt(np.zeros((32, 32, 3), np.uint8), name, severity, seed)


def corrupt_as_released(
    images: Sequence[np.ndarray], name: str, severity: int, seed: int, indices: np.ndarray
) -> np.ndarray:
    """`corrupt`, and then for large pictures the JPEG coding that ImageNet-C's files went through."""
    pixels = corrupt(images, name, severity, seed, indices=indices)
    return pixels if min(pixels.shape[1:3]) <= SMALL_SIDE else digital.jpeg_compression(pixels, [], 85)
