import functools
import gzip
import hashlib
import http.server
import threading

import jax
import numpy as np
import pytest
import scipy.ndimage
from numpy.testing import assert_allclose, assert_array_equal

from tsa_jax import datasets


def write_idx(path, array):
    data = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def test_rotation_matches_scipy(rng):
    images = rng.normal(size=(2, 9, 12))
    expected = scipy.ndimage.rotate(
        images, 40, (1, 2), reshape=False, order=1, mode="grid-constant"
    )
    assert_allclose(datasets.rotate(images, np.radians(40)), expected, atol=1e-5)


def test_noise_pairs_are_rotations_by_their_angles():
    x, y, angle = datasets.rotated_noise(jax.random.key(0), count=5000)
    assert_allclose([x.std(), angle.std()], [1, np.pi / 3**0.5], rtol=0.03)
    assert_allclose(y[-3:], datasets.rotate(x[-3:], angle[-3:]), atol=1e-5)


def test_mnist_files_are_read_or_refused_by_name(tmp_path, rng):
    images, labels = rng.integers(256, size=(5, 28, 28), dtype="u1"), np.arange(5, dtype="u1")
    with pytest.raises(FileNotFoundError, match="train-images"):
        datasets.read_mnist(tmp_path)
    write_idx(tmp_path / "train-images-idx3-ubyte.gz", images)
    write_idx(tmp_path / "train-labels.idx1-ubyte", labels)
    read_images, read_labels = datasets.read_mnist(tmp_path)
    assert_allclose(read_images * 255, images, atol=1e-4)
    assert_array_equal(read_labels, labels)
    for path in sorted(tmp_path.iterdir(), reverse=True):
        path.write_bytes(path.read_bytes()[:-2])
        with pytest.raises(ValueError, match=path.name):
            datasets.read_mnist(tmp_path)


def test_mnist_is_downloaded_verified_and_cached(tmp_path, rng, monkeypatch):
    mirror, images = tmp_path / "mirror", rng.integers(256, size=(3, 28, 28), dtype="u1")
    mirror.mkdir()
    hashes = {}
    for name in datasets._MNIST_SHA256:
        write_idx(path := mirror / f"{name}.gz", images if "images" in name else images[:, 0, 0])
        hashes[name] = hashlib.sha256(gzip.decompress(path.read_bytes())).hexdigest()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=mirror)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        with pytest.raises(ValueError, match="SHA256"):
            datasets.fetch_mnist(tmp_path / "cache", url=url)
        assert not list((tmp_path / "cache").iterdir())
        monkeypatch.setattr(datasets, "_MNIST_SHA256", hashes)
        datasets.fetch_mnist(tmp_path / "cache", url=url)
        server.shutdown()
    folder = datasets.fetch_mnist(tmp_path / "cache", url=url)
    assert_allclose(datasets.read_mnist(folder, split="test")[0] * 255, images, atol=1e-4)


def test_shifted_pairs_are_rolled_by_their_angles():
    key = jax.random.key(0)
    x, y, angle = datasets.shifted_noise(key, count=9, shape=(5, 7), sigma=0, whole_pixels=True)
    for before, after, pixels in zip(x, y, np.rint(angle * [5, 7] / (2 * np.pi)), strict=True):
        assert_allclose(after, np.roll(before, pixels.astype(int), (0, 1)), atol=1e-5)
