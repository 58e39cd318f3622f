"""A folder of pictures, as one array."""

import pathlib
import re
import warnings

import numpy as np
from tqdm.auto import tqdm

from tsa_jax.core.extras import needs_extra
from tsa_jax.io.files import check_size

with needs_extra("pictures"):
    from PIL import Image, ImageOps

_HIDDEN_ON_WINDOWS = "thumbs.db", "desktop.ini"


def read_pictures(folder: str, progress: bool) -> tuple[np.ndarray, list[str]]:
    """(N, H, W), or (N, H, W, 3) if any has colour; and the names of their files."""
    paths = _paths(pathlib.Path(folder))
    first = _pixels(paths[0])
    check_size(folder, len(paths) * first.size)
    pictures = [first]
    for path in tqdm(paths[1:], "reading", unit=" pictures", disable=not progress, leave=False):
        pictures.append(picture := _pixels(path))
        if _format(picture) != _format(first):
            raise ValueError(
                f"the pictures differ in size: {path} is {_format(picture)}, but {paths[0].name} "
                f"is {_format(first)}"
            )
    stack = np.stack(np.broadcast_arrays(*pictures))
    return stack[..., 0] if stack.shape[-1] == 1 else stack, [path.name for path in paths]


def _paths(folder: pathlib.Path) -> list[pathlib.Path]:
    """In the natural order, in which 2 comes before 10."""

    def natural(path: pathlib.Path) -> tuple[list[int | str], str]:
        parts = re.split(r"([0-9]+)", path.stem.casefold())
        return [int(part) if n % 2 else part for n, part in enumerate(parts)], path.name

    known = {end for end, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    seen = [
        path
        for path in sorted(folder.iterdir(), key=natural)
        if not path.name.startswith(".") and path.name.lower() not in _HIDDEN_ON_WINDOWS
    ]
    paths = [path for path in seen if path.suffix.lower() in known and not path.is_dir()]
    if not paths:
        raise ValueError(f"{folder} is a folder with no pictures in it")
    if others := sorted(set(seen) - set(paths)):
        message = f"left out what is not a picture: {others[0]}"
        warnings.warn(message + f" and {len(others) - 1} more" * (len(others) > 1), stacklevel=1)
    return paths


def _pixels(path: pathlib.Path) -> np.ndarray:
    """(H, W, 1 or 3), upright and over black, whichever way the file stores them."""
    try:
        with Image.open(path) as stored:
            if getattr(stored, "n_frames", 1) > 1 and stored.format != "MPO":  # a JPEG and preview
                raise ValueError("it has several frames")
            image = ImageOps.exif_transpose(stored)
            if image.mode[0] in "IF":
                return np.asarray(image, np.float32)[..., None]
            colours = np.asarray(image.convert("RGBA").convert("RGBa"))[..., :3]
    except (Image.DecompressionBombError, OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"{path} cannot be read as one picture ({error})") from None
    return (colours[..., :1] if (colours == colours[..., :1]).all() else colours).copy()


def _format(pixels: np.ndarray) -> str:
    depth = "8 bits" if pixels.dtype == np.uint8 else "over 8 bits"
    return f"{pixels.shape[1]}x{pixels.shape[0]} at {depth}"
