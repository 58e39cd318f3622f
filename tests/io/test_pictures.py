import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from tsa_jax.io.pictures import read_pictures


def test_order_is_natural_and_every_mode_gives_the_same_pixels(tmp_path, rng):
    pixels, turned = rng.integers(0, 256, (5, 4, 6), np.uint8), Image.Exif()
    names = ["v1.png", "V2.PNG", "v10.bmp", "v11.png", "v100.png"]
    for name, own, mode in zip(names, pixels, ["L", "RGBA", "RGB", "P"], strict=False):
        Image.fromarray(own).convert(mode).save(tmp_path / name)
    turned[0x0112] = 6
    Image.fromarray(np.rot90(pixels[4])).save(tmp_path / names[4], exif=turned)
    for name in "._v1.png", "Thumbs.db", "notes.txt":
        (tmp_path / name).write_text("no picture")
    with pytest.warns(UserWarning, match=r"not a picture: .*notes\.txt$"):
        found = read_pictures(str(tmp_path), progress=False)
    assert_array_equal(found[0], pixels)
    assert found[1] == names


def test_depth_and_colour_are_kept(tmp_path, rng):
    deep = rng.integers(0, 2**16, (4, 6), np.uint16)
    Image.fromarray(deep).save(tmp_path / "a.png")
    assert_array_equal(read_pictures(str(tmp_path), progress=False)[0], [deep])
    for name, colour in ("a.png", (9, 9, 9)), ("b.png", (1, 2, 3)):
        Image.new("RGB", (6, 4), colour).save(tmp_path / name)
    assert read_pictures(str(tmp_path), False)[0][:, 0, 0].tolist() == [[9, 9, 9], [1, 2, 3]]


def test_faults_name_the_file(tmp_path):
    with pytest.raises(ValueError, match="no pictures"):
        read_pictures(str(tmp_path), progress=False)
    for name, size in ("a.png", (6, 4)), ("b.png", (4, 6)):
        Image.new("L", size).save(tmp_path / name)
    with pytest.raises(ValueError, match=r"b\.png is 4x6.*a\.png is 6x4"):
        read_pictures(str(tmp_path), progress=False)
    (tmp_path / "b.png").write_bytes((tmp_path / "a.png").read_bytes()[:45])
    with pytest.raises(ValueError, match=r"b\.png cannot be read"):
        read_pictures(str(tmp_path), progress=False)
