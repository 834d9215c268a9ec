"""Any usual image file as upright 8-bit RGB."""

import io
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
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
_DEEP_COLOURS = re.compile(r"RGB[AX]?;16[BLN]")
_LOOKED_AT, _STRAY = 32, 1e-4
SURVEYED_IMAGES = 2000
"""Of a stream, for its levels."""
Levels = Sequence[float] | None
"""The values that become black and white in an image of more than 8 bits."""


def image_reference(value: Any, data_file: Callable[[], File]) -> bytes | File | None:
    """A row's image as its bytes or its file. A path is relative to the data file; remote data cannot name one."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str) and "://" not in value and "://" not in str(listing := data_file()):
        return File(str(Path(listing.shown_as or listing.path).parent / value))
    return value if isinstance(value, bytes | File) else None


def open_image(
    reference: bytes | File | Image.Image | None, where: str, least_side: int | None = None, levels: Levels = None
) -> Image.Image:
    """A large JPEG is decoded at a fraction of its size, with no side under `least_side`."""
    if reference is None:
        raise BadRecord(f"{where}: it holds no image")
    if isinstance(reference, Image.Image):
        return _as_rgb(ImageOps.exif_transpose(reference), levels)
    with _opened(reference, where) as (image, content):
        if least_side:
            image.draft(None, (least_side, least_side))
        if levels and _has_deep_colours(image):
            return Image.fromarray(_in_8_bits(_deep_colours(image, content), *levels))
        return _as_rgb(_upright(image), levels)


def levels_of(references: Iterable[bytes | File | None]) -> Levels:
    """The range of those images that have more than 8 bits, less stray pixels. None if the first ones have 8."""
    low, high = math.inf, -math.inf
    for number, reference in enumerate(references):
        if number >= _LOOKED_AT and low > high:
            break
        with suppress(BadRecord), _opened(reference or b"", "") as (image, content):  # it is named in its turn
            if _has_deep_colours(image) or image.mode.startswith(("I", "F")):
                values = _deep_colours(image, content) if _has_deep_colours(image) else np.asarray(image)
                own = np.nanquantile(values, [_STRAY, 1 - _STRAY], method="nearest")
                low, high = min(low, float(own[0])), max(high, float(own[1]))
    if low >= high:
        return None
    return (0, 65535) if low >= 0 and high <= 65535 and high - low > 65535 / 2 else (low, high)


@contextmanager
def _opened(reference: bytes | File, where: str) -> Iterator[tuple[Image.Image, Any]]:
    try:
        with reference.open_raw() if isinstance(reference, File) else io.BytesIO(reference) as content:
            image = _open_unlimited(content)
            if image.width * image.height > limits.PIXELS:
                raise ValueError(f"{image.width} × {image.height} is over the limit of {limits.PIXELS:,} pixels")
            yield image, content
    except DataChanged:
        raise
    except Image.UnidentifiedImageError:
        raise BadRecord(f"{where}: it is not an image in a known format") from None
    except (OSError, ValueError, SyntaxError, EOFError, InputError, Image.DecompressionBombError) as error:
        raise BadRecord(f"{where}: the image cannot be read ({error})") from error


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    return image if image.getexif().get(_ORIENTATION, 1) == 1 else ImageOps.exif_transpose(image)


def _has_deep_colours(image: Any) -> bool:
    return bool(image.tile and _DEEP_COLOURS.search(str(image.tile[0].args)))


def _deep_colours(image: Image.Image, content: Any) -> np.ndarray:
    """Pillow keeps the high byte of each colour. Told of the other byte order, it keeps the low one."""

    def swapped(args: Any) -> Any:
        if not isinstance(args, str):
            return (swapped(args[0]), *args[1:])
        return args[:-1] + ("L" if args.endswith("B") else "B")

    high = np.asarray(_upright(image), np.uint16)
    content.seek(0)
    again: Any = _open_unlimited(content)
    again.tile = [tile._replace(args=swapped(tile.args)) for tile in again.tile]
    return (high << 8 | np.asarray(_upright(again)))[..., :3]


def _in_8_bits(values: np.ndarray, low: float, high: float) -> np.ndarray:
    scaled = (np.nan_to_num(values.astype(np.float32)) - low) * (255 / (high - low))
    return scaled.round().clip(0, 255).astype(np.uint8)


def _open_unlimited(content: Any) -> Image.Image:
    """Pillow would warn at half our limit."""
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        return Image.open(content, formats=_FORMATS)
    finally:
        Image.MAX_IMAGE_PIXELS = limit


def _as_rgb(image: Image.Image, levels: Levels) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # convert() would clip these to white
        pixels = np.asarray(image, dtype=np.float32)
        full = 65535 if image.mode != "F" else 1 if pixels.max() <= 1 else 255
        if not levels and not 0 <= pixels.min() <= pixels.max() <= full:
            raise ValueError(f"its values run from {pixels.min():g} to {pixels.max():g}, which is no known range")
        image = Image.fromarray(_in_8_bits(pixels, *levels or (0, full)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
