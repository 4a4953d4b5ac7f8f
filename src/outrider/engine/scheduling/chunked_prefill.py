"""Chunked prefill: which of the running requests' tokens go into the next pass."""

from outrider.engine.scheduling.sequence import RequestSequence
from outrider.speculation.batch import Plan

PREFILL_CHUNK = 48  # by default: a pass with so many rows holds other answers up only briefly
_OLDEST_SHARE = 4  # the oldest prompt gets at least one in this many rows, so that it never starves


def plans_for(requests: list[RequestSequence], prefill_rows: int) -> dict[RequestSequence, Plan]:
    """Give every decoding request its root, and share `prefill_rows` among the prompts."""
    granted = _share_rows([r for r in requests if r.unread and r.read < r.encoded], prefill_rows)
    plans = {}
    for request in requests:
        assert request.state is not None
        end = request.images.chunk_end(request.read, request.read + granted.get(request, 0))
        count, tokens = end - request.read, request.text.tokens
        if count < request.unread or (count and end in request.resume_points):
            room = 0
        elif count or not request.written:
            room = 1  # the first token never waits for a drafter to read the prompt
        else:
            room = min(request.room, request.state.longest - len(tokens) + 1)
        if count or room:
            plans[request] = Plan(request, request.state, room, tokens[request.read : end])
    return plans


def _share_rows(prompts: list[RequestSequence], rows: int) -> dict[RequestSequence, int]:
    """After the oldest prompt's share, the one that is nearest its end goes first."""
    if not prompts:
        return {}
    wanted = {r: min(_tokens_until(r, {*r.resume_points, r.encoded}), r.most_rows) for r in prompts}
    granted = {prompts[0]: min(wanted[prompts[0]], max(1, rows // _OLDEST_SHARE))}
    rows -= granted[prompts[0]]
    # A prefix that another request waits for counts as an end.
    for request in sorted(prompts, key=lambda request: _tokens_until(request, request.awaited)):
        more = min(rows, wanted[request] - granted.get(request, 0))
        granted[request], rows = granted.get(request, 0) + more, rows - more
    return granted


def _tokens_until(request: RequestSequence, lengths: set[int]) -> int:
    """Count the tokens to read before the next of these lengths, or else the prompt's end."""
    ahead = (length - request.read for length in lengths if length > request.read)
    return min([request.unread, *ahead])
