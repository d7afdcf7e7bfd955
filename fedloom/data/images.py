"""Converting an image of any size and colour mode to the pixels that a model is given."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedloom.core.numeric import Array
from fedloom.data.io import limits

_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF"]


class UnreadableImage(Exception):
    """An image cannot be read. The message says why, in a few words."""


def read_pixels(path: Path, shape: tuple[int, ...]) -> Array:
    with open_image(path) as image:
        return pixels_of(image, shape)


@contextlib.contextmanager
def open_image(file: Path | IO[bytes]) -> Iterator[Image.Image]:
    """Open an image. Any failure to decode it, then or later, is raised as UnreadableImage."""
    too_large = UnreadableImage(f"more than the limit of {limits.IMAGE_PIXELS:,} pixels")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise UnreadableImage("damaged, or not an image in a known format") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise UnreadableImage(str(error)) from None


def shape_of(image: Image.Image) -> tuple[int, int, int]:
    """An image's own channels, height and width, once it is upright."""
    width, height = ImageOps.exif_transpose(image).size
    channels = 1 if Image.getmodebase(image.mode) == "L" else 3
    return channels, height, width


def pixels_of(image: Image.Image, shape: tuple[int, ...]) -> Array:
    """An image as bytes of shape (channels, height, width): upright, on white where transparent, and resized."""
    channels, height, width = shape
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion would clip all but the darkest 256 levels to white.
        levels = np.asarray(image)
        if image.mode == "F" or levels.min() < 0 or levels.max() > 65535:
            raise UnreadableImage("32-bit pixels, whose range is unknown")
        image = Image.fromarray((levels / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB" if channels == 3 else "L").resize((width, height), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
