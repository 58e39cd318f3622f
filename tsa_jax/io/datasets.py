"""Data for the experiments: rotated and shifted images, and MNIST."""

import functools
import gzip
import math
import os
import pathlib
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.ndimage import map_coordinates
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray

from tsa_jax.core.arrays import as_floats, batch_shape, host_rng
from tsa_jax.core.extras import needs_extra
from tsa_jax.core.gate import gated, on_host

__all__ = [
    "TransformedPairs",
    "fetch_mnist",
    "read_mnist",
    "resize",
    "rotate",
    "rotated_noise",
    "rotated_pairs",
    "shift",
    "shifted_noise",
]
__dir__ = __all__.copy


_BLOCK = 2**20  # pixels made at a time

_MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
# Of the unpacked files, so that a mirror may compress them as it likes.
_MNIST_SHA256 = {
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}


class TransformedPairs(NamedTuple):
    """Pairs with their true angles.

    Attributes:
        x: (N, H, W) images.
        y: the same images, rotated or shifted.
        angle: (N,) for rotations and (N, axes) for shifts, in radians.
    """

    x: np.ndarray
    y: np.ndarray
    angle: np.ndarray


@gated()
def rotate(
    images: Float[ArrayLike, "... H W"], angle: Float[ArrayLike, "..."]
) -> Float[Array, "... H W"]:
    """Rotate anticlockwise about the centre, with bilinear interpolation and zeros outside.

    Args:
        images: Images, (..., H, W).
        angle: Angles in radians, (...), which broadcast with the batch axes of `images`.

    Returns:
        The rotated images, (..., H, W), as floats.
    """
    images, angle = as_floats(images=images, angle=angle)
    if images.ndim < 2:
        raise ValueError(f"images must have shape (..., H, W), got {images.shape}")
    batch_shape(images=images.shape[:-2], angle=angle.shape)
    centre = (np.array(images.shape[-2:], images.dtype) - 1) / 2
    down, right = np.indices(images.shape[-2:], images.dtype) - centre[:, None, None]

    @functools.partial(jnp.vectorize, signature="(h,w),(),()->(h,w)")
    def rotate_one(image: Array, cos: Array, sin: Array) -> Array:
        source = [centre[0] + cos * down + sin * right, centre[1] + cos * right - sin * down]
        return map_coordinates(image, source, order=1)

    return rotate_one(images, jnp.cos(angle), jnp.sin(angle))


def rotated_pairs(
    key: PRNGKeyArray, images: np.ndarray, *, angle: float | None = None
) -> TransformedPairs:
    """Pair each image with its rotation by `angle`, or by a uniform angle.

    Args:
        key: A JAX random key, used only if `angle` is None.
        images: Images, (N, H, W), of any real type.
        angle: One anticlockwise angle for every pair, in radians. None draws each uniformly
            from [-pi, pi).

    Returns:
        A named tuple (x, y, angle) of float32 NumPy arrays: the images and their rotations,
        each (N, H, W), and the angles, (N,), in radians.
    """
    x = on_host("images", images).astype(np.float32, copy=False)
    if x.ndim != 3:
        raise ValueError(f"images must have shape (N, H, W), got {x.shape}")
    if angle is None:
        angles = np.asarray(jax.random.uniform(key, (len(x),), jnp.float32, -math.pi, math.pi))
    else:
        angles = np.full(len(x), angle, np.float32)
    y, height = np.empty_like(x), max(_BLOCK // math.prod(x.shape[1:]), 1)
    for start in range(0, len(x), height):
        block = slice(start, start + height)
        y[block] = rotate(x[block], angles[block])
    return TransformedPairs(x, y, angles)


def rotated_noise(
    key: PRNGKeyArray, *, count: int, size: int = 16, angle: float | None = None
) -> TransformedPairs:
    """The paper's training data: square patches of standard normal noise, and their rotations.

    Args:
        key: A JAX random key.
        count: The number of pairs.
        size: The side of a patch, in pixels.
        angle: One anticlockwise angle for every pair, in radians. None draws each uniformly
            from [-pi, pi).

    Returns:
        A named tuple (x, y, angle) of float32 NumPy arrays: the patches and their rotations,
        each (count, size, size), and the angles, (count,), in radians.
    """
    noise_key, angle_key = jax.random.split(key)
    noise = host_rng(noise_key).standard_normal((count, size, size), np.float32)
    return rotated_pairs(angle_key, noise, angle=angle)


def shift(images: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Shift images cyclically down and right, by whole pixels or not.

    This is Fourier interpolation, on the host.

    Args:
        images: Images, (N, H, W). Arrays (N, L) and (N, H, W, Z) shift along 1 and 3 axes.
        pixels: Each image's shift along each axis, in pixels: (N, 2) for (down, right), or
            (N, 1) or (N, 3).

    Returns:
        The shifted images, as a NumPy array of their shape in float32 or wider.
    """
    images, pixels = on_host("images", images), on_host("pixels", pixels).astype(float)
    if images.ndim < 2 or pixels.shape != (len(images), images.ndim - 1):
        raise ValueError(
            f"pixels must hold one shift for each image and axis, got {pixels.shape} "
            f"for images of shape {images.shape}"
        )
    sides, axes = images.shape[1:], range(1, images.ndim)
    rates = np.stack(np.meshgrid(*map(np.fft.fftfreq, sides), indexing="ij"))
    shifted = np.empty(images.shape, np.promote_types(images.dtype, np.float32))
    height = max(_BLOCK // math.prod(sides), 1)
    for start in range(0, len(images), height):
        block = slice(start, start + height)
        turns = np.exp(-2j * np.pi * np.tensordot(pixels[block], rates, 1))
        shifted[block] = np.fft.ifftn(np.fft.fftn(images[block], axes=axes) * turns, axes=axes).real
    return shifted


def shifted_noise(
    key: PRNGKeyArray,
    *,
    count: int,
    shape: tuple[int, ...],
    sigma: float = 0.1,
    whole_pixels: bool = False,
) -> TransformedPairs:
    """Standard normal noise, and its uniform cyclic shifts with noise `sigma` added.

    Args:
        key: A JAX random key.
        count: The number of pairs.
        shape: The sides of one example in pixels, such as (L,) or (H, W). Every axis is
            shifted.
        sigma: The standard deviation of the noise added to y, where that of x is 1.
        whole_pixels: Whether to round the shifts to whole pixels.

    Returns:
        A named tuple (x, y, angle) of float32 NumPy arrays. x and y are `(count, *shape)`. The
        angles, (count, axes), are in radians: 2 pi times the shift over the side.
    """
    rng = host_rng(key)
    x = rng.standard_normal((count, *shape), np.float32)
    pixels = rng.uniform(-0.5, 0.5, (count, len(shape))) * shape
    pixels = np.rint(pixels) if whole_pixels else pixels
    y = shift(x, pixels) + np.float32(sigma) * rng.standard_normal(x.shape, np.float32)
    return TransformedPairs(x, y, (2 * np.pi * pixels / shape).astype(np.float32))


def resize(images: np.ndarray, *, size: int) -> np.ndarray:
    """Resample images to size by size with an antialiased linear filter.

    Args:
        images: Images, (N, H, W), of any real type.
        size: The new side, in pixels.

    Returns:
        A float32 NumPy array, (N, size, size).
    """
    images = on_host("images", images).astype(np.float32, copy=False)
    return np.asarray(jax.image.resize(images, (len(images), size, size), "linear"))


def fetch_mnist(
    folder: str | os.PathLike[str] | None = None, *, url: str = _MNIST_URL
) -> pathlib.Path:
    """Download and verify MNIST (LeCun, Cortes and Burges) unless it is there.

    This needs pooch, from the `experiments` extra.

    Args:
        folder: Where to keep the files. None means the user's cache.
        url: The address under which the four gzipped IDX files lie. The default is a public
            mirror.

    Returns:
        The folder that holds the four unpacked files, to pass to `read_mnist`.
    """
    with needs_extra("experiments"):
        import pooch

    def download(source: str, target: str, cache: pooch.Pooch) -> None:
        pooch.HTTPDownloader()(f"{source}.gz", target, cache)
        pathlib.Path(target).write_bytes(gzip.decompress(pathlib.Path(target).read_bytes()))

    cache = pooch.create(folder or pooch.os_cache("tsa_jax"), url, registry=_MNIST_SHA256)
    for name in _MNIST_SHA256:
        cache.fetch(name, downloader=download)
    return pathlib.Path(cache.abspath)


def read_mnist(
    folder: str | os.PathLike[str], *, split: str = "train"
) -> tuple[np.ndarray, np.ndarray]:
    """Images and labels from MNIST's IDX files, gzipped or not.

    Args:
        folder: The folder that holds the files, such as the one from `fetch_mnist`.
        split: "train" or "test".

    Returns:
        (images, labels): float32 in [0, 1], (N, 28, 28), and uint8 digits, (N,).

    Raises:
        FileNotFoundError: If a file is missing.
        ValueError: If `split` is unknown, or a file is damaged.
    """
    if split not in ("train", "test"):
        raise ValueError(f"split must be 'train' or 'test', got {split!r}")
    prefix = "train" if split == "train" else "t10k"
    images = _read_idx(pathlib.Path(folder), f"{prefix}-images-idx3-ubyte", axes=3)
    labels = _read_idx(pathlib.Path(folder), f"{prefix}-labels-idx1-ubyte", axes=1)
    if len(images) != len(labels):
        raise ValueError(f"{folder} has {len(images)} {split} images but {len(labels)} labels")
    return images / np.float32(255), labels


def _read_idx(folder: pathlib.Path, name: str, *, axes: int) -> np.ndarray:
    # Some unpacking tools write the name with a dot before "idx".
    spellings = name, f"{name}.gz", name.replace("-idx", ".idx")
    path = next((folder / s for s in spellings if (folder / s).is_file()), None)
    if path is None:
        raise FileNotFoundError(f"{folder} has no {name} or {name}.gz")
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from None
    header = 4 + 4 * axes
    if len(data) < header or data[:4] != bytes([0, 0, 8, axes]):
        raise ValueError(f"{path} is not an IDX file of bytes with {axes} axes")
    shape = np.frombuffer(data, ">u4", axes, offset=4).tolist()
    if len(data) - header != math.prod(shape):
        raise ValueError(f"{path} has {len(data) - header} bytes of data, but declares {shape}")
    return np.frombuffer(data, np.uint8, offset=header).reshape(shape)
