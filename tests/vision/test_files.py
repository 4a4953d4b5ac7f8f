"""A file gives the picture that a person sees in it, or a clear error."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from outrider import OutriderError
from outrider.files import images
from outrider.files.images import Picture, Sent
from outrider.models.file_names import projectors_of
from tests.seeing import in_base64, noise, saved_as

PICTURE = noise(0)
GREY = PICTURE.convert("L")


def rotated():
    (exif := Image.Exif())[0x0112] = 6
    return saved_as(PICTURE.rotate(90, expand=True), "JPEG", exif=exif, quality=100, subsampling=0)


def half_clear():
    (image := PICTURE.convert("RGBA")).paste((0, 0, 0, 0), (0, 0, 24, 32))
    (seen := PICTURE.copy()).paste("white", (0, 0, 24, 32))
    return saved_as(image), seen


@pytest.mark.parametrize(
    ("given", "seen"),
    [
        (rotated(), PICTURE),
        half_clear(),
        (saved_as(Image.new("P", (4, 4)), "GIF", transparency=0), Image.new("L", (4, 4), 255)),
        (saved_as(GREY), GREY),
        (saved_as(Image.fromarray(np.array(GREY).astype(np.uint16) * 257)), GREY),
        (saved_as(PICTURE.convert("CMYK"), "JPEG", quality=100), PICTURE),
        (saved_as(PICTURE, "WEBP", lossless=True), PICTURE),
        (saved_as(PICTURE, "GIF", save_all=True, append_images=[noise(1)]), PICTURE),
        (Sent("\n".join(in_base64(PICTURE).rstrip("="))), PICTURE),
        (f"data:image/jpeg;base64,{in_base64(PICTURE)}", PICTURE),
    ],
    ids=range(10),
)
def test_a_file_gives_what_a_person_sees(given, seen):
    found, expected = (
        np.array(x, float) for x in (Picture.of(given).pixels(), seen.convert("RGB"))
    )
    assert np.abs(found - expected).mean() < 6


@given(st.sampled_from(["PNG", "JPEG", "GIF", "WEBP", "TIFF"]), st.integers(0, 400), st.booleans())
def test_a_damaged_file_gives_a_picture_or_our_error(format, place, is_cut):
    data = bytearray(saved_as(PICTURE, format))
    data[place : None if is_cut else place + 1] = b"\xff"
    try:
        assert Picture.of(data).pixels().mode == "RGB"
    except OutriderError as error:
        assert "The image" in str(error)


def test_limits_are_met_before_decoding(monkeypatch):
    header = saved_as(Image.new("1", (9000, 9000)))[:100]
    with pytest.raises(OutriderError, match="9,000 by 9,000 pixels"):
        Picture.of(header).pixels()
    monkeypatch.setattr(images, "LARGEST_IMAGE", 100)
    for large in (Sent("A" * 200), bytes(101), __file__):
        with pytest.raises(OutriderError, match="over the limit"):
            Picture.of(large)


@pytest.mark.parametrize(
    ("names", "found"),
    [
        (["mmproj-a-3b-Q8_0.gguf", "mmproj-a-3b-f16.gguf", "b.gguf"], "mmproj-a-3b-f16.gguf"),
        (["a-3b.mmproj-Q8_0.gguf", "b.gguf"], "a-3b.mmproj-Q8_0.gguf"),
        (["mmproj-BF16.gguf", "mmproj-F16.gguf", "a-3b-Q8_0.gguf"], "mmproj-F16.gguf"),
        (["mmproj-maker_a-3b-f16.gguf", "b.gguf"], "mmproj-maker_a-3b-f16.gguf"),
        (["mmproj-model-f16.gguf"], "mmproj-model-f16.gguf"),
        (["mmproj-F16.gguf", "b.gguf"], None),
        (["mmproj-b-f16.gguf"], None),
    ],
)
def test_an_mmproj_file_counts_only_if_it_is_the_models(names, found):
    own = "a-3b-Q4_K_M.gguf"
    assert next(iter(projectors_of(own, [own, *names], False)), None) == found
