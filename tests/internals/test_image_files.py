"""Pictures as cameras, phones and editors save them."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from torch_metalq._cli import image_files
from torch_metalq._cli.image_files import read_image

RED, BLUE, WHITE = (200, 30, 30), (30, 30, 200), (255, 255, 255)
ORIENTATION = 0x0112


def flag(mode="RGB", left=RED, right=BLUE):
    image = Image.new(mode, (64, 32), right)
    image.paste(Image.new(mode, (32, 32), left))
    return image


def encoded(image, format, **settings):
    file = io.BytesIO()
    image.save(file, format, **settings)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def call(data, megapixels=1):
        # The suffix is wrong for nearly all of them.
        (tmp_path / "a.jpg").write_bytes(data)
        return read_image(str(tmp_path / "a.jpg"), megapixels)

    return call


def assert_shows(image, left, right):
    assert (image.mode, image.size, image.info) == ("RGB", (64, 32), {})
    np.testing.assert_allclose(np.asarray(image)[16, [8, 56]], [left, right], atol=6)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF"])
def test_a_photo_taken_sideways_is_upright(format, read):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    sideways = flag().transpose(Image.Transpose.ROTATE_90)
    assert_shows(read(encoded(sideways, format, exif=exif.tobytes())), RED, BLUE)


@pytest.mark.parametrize(
    ("image", "format", "left", "right"),
    [
        (flag("RGBA", (*RED, 255), (0, 0, 0, 0)), "PNG", RED, WHITE),
        (flag("RGBA", (*RED, 255), (0, 0, 0, 128)), "WEBP", RED, (127,) * 3),
        (flag("RGBA", (*RED, 255), (0, 0, 0, 0)).quantize(), "PNG", RED, WHITE),
        (flag("LA", (50, 255), (0, 0)), "PNG", (50,) * 3, WHITE),
        (flag().quantize(), "GIF", RED, BLUE),
        (flag().convert("CMYK"), "JPEG", RED, BLUE),
        (flag("L", 50, 200), "JPEG", (50,) * 3, (200,) * 3),
        (flag("1", 0, 1), "BMP", (0,) * 3, WHITE),
        (flag("I;16", 50 * 256, 200 * 256), "PNG", (50,) * 3, (200,) * 3),
        (flag("F", 0.25, 0.5), "TIFF", (0,) * 3, WHITE),
    ],
)
def test_every_kind_of_pixel(image, format, left, right, read):
    assert_shows(read(encoded(image, format)), left, right)


def test_a_colour_profile_is_applied_unless_it_is_damaged(read):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    assert_shows(read(encoded(flag(), "PNG", icc_profile=swapped)), BLUE, RED)
    assert_shows(read(encoded(flag(), "PNG", icc_profile=swapped[:50])), RED, BLUE)


def test_only_an_animation_warns_of_its_other_frames(read, recwarn):
    more = {"save_all": True, "append_images": [flag(left=WHITE)]}
    assert_shows(read(encoded(flag(), "MPO", **more)), RED, BLUE)
    assert not recwarn
    with pytest.warns(UserWarning, match="only the first is used"):
        assert_shows(read(encoded(flag(), "GIF", **more)), RED, BLUE)


def test_a_large_picture_is_shrunk_and_a_huge_one_refused(read, capsys):
    assert_shows(read(encoded(flag().resize((640, 320)), "PNG"), 0.0020481), RED, BLUE)
    assert "from 640x320 to 64x32" in capsys.readouterr().err
    data = encoded(flag(), "PNG")
    header = b"IHDR" + struct.pack(">II", 40000, 40000) + data[24:29]
    with pytest.raises(ValueError, match="has over 178 megapixels"):
        read(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "HEIF", "AVIF", "GIF"])
@pytest.mark.parametrize("share", [0.05, 0.8])
def test_a_file_that_is_cut_short(format, share, read):
    pillow_heif.register_heif_opener()
    data = encoded(Image.effect_noise((64, 64), 50).convert("RGB"), format)
    with pytest.raises(ValueError, match=r"a\.jpg .*damaged or cut short"):
        read(data[: int(len(data) * share)])


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "is empty"), (b"%PDF-1.4\n", "application/pdf"), (b"%!PS-Adobe-3.0\n", "not a picture")],
)
def test_a_file_that_is_no_picture(data, message, read):
    with pytest.raises(ValueError, match=message):
        read(data)


def test_heic_without_its_library(read, monkeypatch):
    pillow_heif.register_heif_opener()
    data = encoded(flag(), "HEIF")
    monkeypatch.setattr(image_files, "find_spec", lambda name: None)
    monkeypatch.delitem(Image.OPEN, "HEIF")
    with pytest.raises(ValueError, match="pip install pillow-heif"):
        read(data)
