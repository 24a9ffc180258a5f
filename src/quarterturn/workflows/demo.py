"""`demo`: render pictures, train on them, shift them, and adapt. It needs no network."""

from pathlib import Path
from typing import Any

from quarterturn.data.characters import render_characters
from quarterturn.settings import require_seed
from quarterturn.workflows.bench import bench
from quarterturn.workflows.train import train

_SHIFTS = ("clean", "gaussian_noise", "impulse_noise", "fog")


def demo(out: Path, seed: int = 0, images: int = 6000, progress: bool = False) -> dict[str, Any]:
    """Leave the model and the results in `out`, and return the results."""
    require_seed(seed)
    model = out / "letters.safetensors"
    pictures = render_characters(images, 2 * seed)
    # A mirrored letter is no longer that letter.
    train(
        pictures,
        model,
        seed=seed,
        progress=progress,
        depth=8,
        mirror=False,
        epochs=4,
        batch_size=64,
        lr=0.05,
        filter_norm=1,
    )
    unseen = render_characters(images // 12, 2 * seed + 1)
    return bench(
        model, unseen, "ttt-online,auto", shifts=_SHIFTS, seeds=seed, out=out, progress=progress, views=8
    )
