"""What we need of a library that encodes images."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

from outrider.sampling.logits import FloatArray

if TYPE_CHECKING:
    from PIL.Image import Image


class Rows(NamedTuple):
    """Rows of the prompt that start from the encoder's vectors."""

    placeholder: int
    length: int
    columns: int = 0  # if they have positions in two dimensions


Layout = list[int | Rows]  # with the tokens that open, part and close them


class ImageEncoder(Protocol):
    identity: str  # all that its vectors depend on, beside the image
    sees_images_whole: bool  # whether the text model attends in both directions within a span

    def layout(self, image: "Image") -> Layout: ...

    def encode(self, image: "Image") -> FloatArray:
        """Return (rows, hidden), in the layout's order."""
