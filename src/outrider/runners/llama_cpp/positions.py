"""From a token's place in its text to the position by which llama.cpp knows its cell.

The two differ after an image whose rows form a grid. All cells of such an image have one position,
so a text is never cut inside it.
"""

from outrider.image_tokens import ImageToken, placed
from outrider.runners.llama_cpp.memory import BatchRow


class Positions:
    def __init__(self) -> None:
        self._grids: dict[int, dict[int, int]] = {}  # by id: each one's lag, by where it ends

    def of(self, id: int, place: int) -> int:
        return place - sum(lag for end, lag in self._grids.get(id, {}).items() if end <= place)

    def add(self, row: BatchRow) -> tuple[int, int, int]:
        """Return a row's time, height and width."""
        token, place = row.token, row.position
        (time, height, width), _ = placed(token, place - self.of(row.ids[0], place))
        if isinstance(token, ImageToken) and token.span.columns:
            for id in row.ids:
                end = place - token.row + token.span.length
                self._grids.setdefault(id, {})[end] = token.span.lag
        return place + time, place + height, place + width

    def remove(self, id: int, start: int) -> None:
        if grids := self._grids.get(id):
            self._grids[id] = {end: lag for end, lag in grids.items() if end <= start}

    def copy(self, source: int, target: int, stop: int) -> None:
        if grids := self._grids.get(source):
            self._grids[target] = {end: lag for end, lag in grids.items() if end <= stop}
