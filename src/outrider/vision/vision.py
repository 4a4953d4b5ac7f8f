"""One model's images: from a picture to its tokens, with what is remembered of recent ones."""

import contextlib
import functools
import hashlib
import logging
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future

import numpy as np
from cachetools import LRUCache

from outrider.errors import OutriderError, explained
from outrider.files.images import Picture
from outrider.image_tokens import ImageToken, Span
from outrider.sampling.logits import FloatArray
from outrider.vision.encoder import ImageEncoder, Layout, Rows

log = logging.getLogger("outrider.progress")

_MOST_LAYOUTS, _MOST_BYTES = 4096, 128 << 20  # that are remembered; the bytes are of vectors

Key = tuple[Hashable, bytes]  # a salt, so that timing tells nobody of another's image; a digest


class Vision:
    """Any thread may call it. The encoder is loaded when the first image comes."""

    def __init__(self, name: str, load: Callable[[], ImageEncoder], pauses_in_grids: bool) -> None:
        self._name, self._load, self._pauses_in_grids = name, load, pauses_in_grids
        self._failure = f"{name} cannot read this image"
        self._layouts = LRUCache[Key, Layout](_MOST_LAYOUTS)
        self._vectors = LRUCache[Key, FloatArray](_MOST_BYTES, lambda rows: rows.nbytes)
        self._caches, self._loading = threading.Lock(), threading.Lock()
        self.encoding = threading.Lock()  # held around `encoded`: one image at a time

    def layout(self, picture: Picture, salt: Hashable) -> Layout:
        with self._caches:
            layout = self._layouts.get((salt, picture.digest))
        if layout is None:
            with self._loading, explained(self._failure):  # the lock also bounds pixels' memory
                layout = self._encoder.layout(picture.pixels())
            with self._caches:
                self._layouts[salt, picture.digest] = layout
        return layout

    def tokens(self, picture: Picture, salt: Hashable) -> list[int]:
        layout, tokens, first = self.layout(picture, salt), list[int](), 0
        key = hashlib.sha256(self._encoder.identity.encode() + picture.digest).digest()
        vectors = _Vectors(self, picture, salt)
        for each in layout:
            if isinstance(each, Rows):
                seen = self._encoder.sees_images_whole
                read = seen or (each.columns > 0 and not self._pauses_in_grids)
                span = Span(key, first, each.length, each.columns, seen, read, vectors)
                tokens += (ImageToken(each.placeholder, span, row) for row in range(each.length))
                first += each.length
            else:
                tokens.append(each)
        return tokens

    def forget(self) -> None:
        with self._caches:
            self._layouts.clear()
            self._vectors.clear()

    def remembered(self, picture: Picture, salt: Hashable) -> FloatArray | None:
        with self._caches:
            return self._vectors.get((salt, picture.digest))

    def encoded(self, picture: Picture, salt: Hashable) -> FloatArray:
        count = sum(each.length for each in self.layout(picture, salt) if isinstance(each, Rows))
        with explained(self._failure):
            if (rows := self.remembered(picture, salt)) is None:
                rows = np.ascontiguousarray(self._encoder.encode(picture.pixels()), np.float32)
            if len(rows) != count or not np.isfinite(rows).all():
                raise OutriderError(f"The image encoder of {self._name} gives unusable vectors.")
            with self._caches, contextlib.suppress(ValueError):  # they may be too large to keep
                self._vectors[salt, picture.digest] = rows
        return rows

    @functools.cached_property
    def _encoder(self) -> ImageEncoder:
        log.info("Loading the image encoder of %s.", self._name)
        return self._load()


class _Vectors:
    """They are encoded on a thread of their own, so that other requests' answers go on.

    Nothing queues for the encoder. A request asks again at each step, so if it is cancelled while
    it waits, its image is never encoded.
    """

    def __init__(self, vision: Vision, picture: Picture, salt: Hashable) -> None:
        self._vision, self._salt = vision, salt
        self._picture: Picture | None = picture  # until the work has begun
        self._rows, self._beginning = Future[FloatArray](), threading.Lock()

    def are_ready(self) -> bool:
        self._begin(waits=False)
        return self._rows.done() and self._rows.result() is not None

    def row(self, number: int) -> FloatArray:
        self._begin(waits=True)
        row: FloatArray = self._rows.result()[number]
        return row

    def _begin(self, waits: bool) -> None:
        with self._beginning:
            if (picture := self._picture) is None:
                return
            if (rows := self._vision.remembered(picture, self._salt)) is not None:
                self._rows.set_result(rows)
            elif self._vision.encoding.acquire(blocking=waits):
                try:
                    threading.Thread(
                        target=self._run, args=[picture], name="outrider-image", daemon=False
                    ).start()
                except RuntimeError:  # the system has no thread left
                    self._vision.encoding.release()
                    raise
            else:
                return
            self._picture = None

    def _run(self, picture: Picture) -> None:
        try:
            self._rows.set_result(self._vision.encoded(picture, self._salt))
        except BaseException as error:
            self._rows.set_exception(error)
        finally:
            self._vision.encoding.release()
