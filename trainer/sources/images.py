"""Any usual image file as upright 8-bit RGB."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from trainer.errors import BadRecord, DataChanged, InputError
from trainer.sources import limits
from trainer.storage.files import File

# Named, because Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_ORIENTATION = 0x0112


def image_reference(value: Any, data_file: Callable[[], File]) -> bytes | File | None:
    """A row's image as its bytes or its file. A path is relative to the data file; remote data cannot name one."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str) and "://" not in value and "://" not in str(listing := data_file()):
        return File(str(Path(listing.shown_as or listing.path).parent / value))
    return value if isinstance(value, bytes | File) else None


def open_image(reference: bytes | File | Image.Image | None, where: str, least_side: int | None = None) -> Image.Image:
    """A large JPEG is decoded at a fraction of its size, with no side under `least_side`."""
    if reference is None:
        raise BadRecord(f"{where}: it holds no image")
    if isinstance(reference, Image.Image):
        return _as_rgb(ImageOps.exif_transpose(reference))
    try:
        with reference.open_raw() if isinstance(reference, File) else io.BytesIO(reference) as content:
            image = _open_unlimited(content)
            if image.width * image.height > limits.PIXELS:
                raise ValueError(f"{image.width} × {image.height} is over the limit of {limits.PIXELS:,} pixels")
            if least_side:
                image.draft(None, (least_side, least_side))
            image.load()
            if image.getexif().get(_ORIENTATION, 1) != 1:
                image = ImageOps.exif_transpose(image)
            return _as_rgb(image)
    except DataChanged:
        raise
    except Image.UnidentifiedImageError:
        raise BadRecord(f"{where}: it is not an image in a known format") from None
    except (OSError, ValueError, SyntaxError, EOFError, InputError, Image.DecompressionBombError) as error:
        raise BadRecord(f"{where}: the image cannot be read ({error})") from error


def _open_unlimited(content: Any) -> Image.Image:
    """Pillow would warn at half our limit."""
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        return Image.open(content, formats=_FORMATS)
    finally:
        Image.MAX_IMAGE_PIXELS = limit


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # convert() would clip these to white
        pixels = np.asarray(image, dtype=np.float32)
        full = 65535 if image.mode != "F" else 1 if pixels.max() <= 1 else 255
        if not 0 <= pixels.min() <= pixels.max() <= full:
            raise ValueError(f"its values run from {pixels.min():g} to {pixels.max():g}, which is no known range")
        image = Image.fromarray((pixels * (255 / full)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
