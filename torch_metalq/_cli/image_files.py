"""Reads a user's picture as a viewer would show it: upright, in sRGB, and on white."""

import io
import math
import re
import warnings
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import chardet
import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from .._base.text import note

# Pillow knows many more, and would hand PostScript to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "GIF", "TIFF", "BMP", "JPEG2000", "PPM")
# The further frames of these are thumbnails, depth maps or gain maps.
_WITH_SIDE_FRAMES = ("MPO", "HEIF")
_URL = re.compile(r"[a-z][a-z0-9+.-]*://|data:", re.IGNORECASE)
_ENOUGH_TO_RECOGNISE = 512
_FLOAT_OR_WIDE_MODES = ("I", "F")


def _formats() -> list[str]:
    if find_spec("pillow_heif"):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _why_unknown(start: bytes) -> str:
    if not start:
        return "is empty"
    kind = chardet.detect(start)["mime_type"] or ""
    if kind in ("image/heic", "image/heif") and "HEIF" not in Image.OPEN:
        return "is a HEIC picture; run `pip install pillow-heif` to read it, or export it as JPEG"
    if kind.removeprefix("image/").upper().replace("HEIC", "HEIF") in _FORMATS:
        return f"starts as {kind} does, but is damaged or cut short"
    return f"is not a picture that can be read here ({kind}); export it as PNG or JPEG"


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip every value at 255."""
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode not in _FLOAT_OR_WIDE_MODES:
        return image
    # These have no agreed white, so the picture's own range is taken.
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    values -= values.min()
    return Image.fromarray((values * (255 / (values.max() or 1))).round().astype(np.uint8))


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile and image.mode in ("RGB", "CMYK", "L"):
        # Viewers pass over a profile that is damaged, or that is for other channels.
        with suppress(ImageCms.PyCMSError):
            own, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, own, srgb, outputMode="RGB") or image
    return image.convert("RGB")


def _as_shown(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    image = _in_eight_bits(ImageOps.exif_transpose(image))
    if not image.has_transparency_data:
        return _in_srgb(image, profile)
    image = image.convert("RGBA")
    shown = Image.new("RGB", image.size, "white")
    shown.paste(_in_srgb(image.convert("RGB"), profile), mask=image.getchannel("A"))
    return shown


def _decode(file: io.BufferedReader, name: str) -> Image.Image:
    start = file.peek(_ENOUGH_TO_RECOGNISE)[:_ENOUGH_TO_RECOGNISE]
    try:
        with warnings.catch_warnings():
            # A phone's 108 megapixels draw this. Pillow's error, at twice its limit, stays.
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            stored = Image.open(file, formats=_formats())
            image = _as_shown(stored)
        has_more = getattr(stored, "is_animated", False) and stored.format not in _WITH_SIDE_FRAMES
    except UnidentifiedImageError:
        raise ValueError(f"{name} {_why_unknown(start)}") from None
    except Image.DecompressionBombError:
        most = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
        raise ValueError(f"{name} has over {most} megapixels; save a smaller copy") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise ValueError(f"{name} is damaged or cut short: {str(error).strip()}") from error
    if has_more:
        warnings.warn(f"{name} has several frames or pages; only the first is used", stacklevel=3)
    return image


def read_image(name: str, most_megapixels: float) -> Image.Image:
    """In RGB. Its contents decide its format, whatever its suffix says."""
    path = Path(name).expanduser()
    if _URL.match(name):
        raise ValueError("a picture must be a local file, not a URL; download it first")
    if path.is_dir():
        raise ValueError(f"{name} is a folder, not a picture")
    if not path.exists():
        raise ValueError(f"there is no file {name}")
    with path.open("rb") as file:
        image = _decode(file, name)
    width, height = image.size
    if (scale := math.sqrt(most_megapixels * 1e6 / (width * height))) < 1:
        size = (max(1, int(width * scale)), max(1, int(height * scale)))
        note(f"Shrinking {name} from {width}x{height} to {size[0]}x{size[1]}; see --max-megapixels")
        image = image.resize(size, Image.Resampling.LANCZOS)
    # Or a processor might apply the orientation or the transparency again.
    image.info.clear()
    return image
