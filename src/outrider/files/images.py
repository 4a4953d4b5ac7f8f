"""An image that a user gives, and the picture that a person would see in it."""

import base64
import contextlib
import hashlib
import io
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from outrider.errors import OutriderError, first_line, needs_extra, size_text
from outrider.files.failures import trying_to

if TYPE_CHECKING:
    from PIL.Image import Image

LARGEST_IMAGE, MOST_PIXELS = 30_000_000, 64_000_000  # a phone's best photo has 50 million
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
SUFFIXES = ("png", "jpg", "jpeg", "webp", "gif", "bmp", "tif", "tiff", "avif")
_ONLY_DATA = "Outrider fetches no address, and its server reads no path. Send the image as base64."


class Sent(NamedTuple):
    """An image from a client of the server. It counts only as data, never as a path."""

    text: str

    def __repr__(self) -> str:
        return f"Sent({hashlib.sha256(self.text.encode(errors='replace')).hexdigest()})"


@dataclass(frozen=True)
class Picture:
    """It is decoded only when its pixels are needed."""

    digest: bytes
    source: "bytes | Image" = field(repr=False, compare=False)

    @classmethod
    def of(cls, given: object) -> Self:
        """Take a path, a data URL, a file's bytes or a PIL image."""
        if isinstance(given, cls):
            return given
        if isinstance(given, Sent) or (isinstance(given, str) and given.startswith("data:")):
            given = _decoded(given.text if isinstance(given, Sent) else given)
        elif isinstance(given, str | os.PathLike):
            given = _read(os.fspath(given))
        if isinstance(given, bytes | bytearray):
            _check_size(len(given))
            return cls(hashlib.sha256(given).digest(), bytes(given))
        with needs_extra("images", "Reading an image"):
            from PIL.Image import Image
        if not isinstance(given, Image):
            raise OutriderError("An image must be a path, bytes, a data URL or a PIL image.")
        with _decoding():
            seen = _as_seen(given)
        return cls(hashlib.sha256(ascii(seen.size).encode() + seen.tobytes()).digest(), seen)

    def pixels(self) -> "Image":
        """Return it in RGB. Of an animation, that is the first frame."""
        if not isinstance(self.source, bytes):
            return self.source
        with needs_extra("images", "Reading an image"):
            from PIL import Image
        with _decoding():
            return _as_seen(Image.open(io.BytesIO(self.source), formats=FORMATS))


def _check_size(size: int) -> None:
    if size > LARGEST_IMAGE:
        raise OutriderError(f"The image is over the limit of {size_text(LARGEST_IMAGE)}.")


def _decoded(text: str) -> bytes:
    data = "".join((text.partition(",")[2] if text.startswith("data:") else text).split())
    _check_size(len(data) * 3 // 4 - 2)
    try:
        return base64.b64decode(data + "=" * (-len(data) % 4), validate=True)
    except ValueError as error:
        raise OutriderError(f"The image is not base64. {_ONLY_DATA}") from error


def _read(name: str) -> bytes:
    if "://" in name:
        raise OutriderError(f"Outrider fetches no address. Download {name[:200]} first.")
    if not os.path.isfile(path := Path(os.path.expanduser(name))):
        raise OutriderError(f"There is no image file {name[:200]}.")
    with trying_to("read", path):
        _check_size(path.stat().st_size)
        return path.read_bytes()


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    except Image.DecompressionBombError as error:
        raise OutriderError(f"The image is over the limit of {MOST_PIXELS:,} pixels.") from error
    except UnidentifiedImageError as error:
        raise OutriderError(f"The image is damaged, or none of {', '.join(FORMATS)}.") from error
    except OutriderError:
        raise
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise OutriderError(f"The image is damaged: {first_line(error)}.") from error


def _as_seen(image: "Image") -> "Image":
    """Turn it upright, and lay it on white."""
    from PIL import Image, ImageOps

    if not 0 < image.width * image.height <= MOST_PIXELS:
        raise OutriderError(
            f"The image has {image.width:,} by {image.height:,} pixels, and the limit is "
            f"{MOST_PIXELS:,} in all."
        )
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip such greys to white
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
