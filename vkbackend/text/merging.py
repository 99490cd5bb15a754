"""Pair merging, the step that byte-level BPE and SentencePiece share."""

from collections.abc import Mapping, Sequence
from heapq import heappop, heappush
from itertools import pairwise


def rank_merges(merges: Sequence[str]) -> dict[str, int]:
    # Built backwards, so that a repeated merge keeps its first rank.
    return dict(zip(reversed(list(merges)), reversed(range(len(merges))), strict=True))


def merge_pairs(word: str, ranks: Mapping[str, int], separator: str) -> list[str]:
    """Starting from characters, joins the neighbours of lowest rank, leftmost first, until no pair has a rank.

    A pair's key in `ranks` is left + separator + right. Pairs wait in a list for each rank, with only the ranks in a
    heap, so a word of a million characters takes linear time. A symbol is known by the position at which it starts.
    """
    size, rank_of = len(word), ranks.get
    symbols = list(word)
    previous = list(range(-1, size))
    pair_rank = [*map(rank_of, map(separator.join, pairwise(word))), None]
    waiting: dict[int, list[int]] = {}
    for left, rank in enumerate(pair_rank):
        if rank is not None:
            waiting.setdefault(rank, []).append(left)
    turns = sorted(waiting)
    # New pairs whose rank has had its turn. None lies right of the last merge, so they come before all that wait.
    urgent: list[tuple[int, int]] = []

    def queue(left: int, rank: int) -> None:
        if rank <= turn:
            heappush(urgent, (rank, left))
        elif rank in waiting:
            waiting[rank].append(left)
        else:
            waiting[rank] = [left]
            heappush(turns, rank)

    while turns:
        turn = heappop(turns)
        lefts = waiting.pop(turn)
        lefts.sort(reverse=True)
        while lefts or urgent:
            queued, left = heappop(urgent) if urgent else (turn, lefts.pop())
            if pair_rank[left] != queued:
                continue  # one of the two has merged since this was queued
            right = left + len(symbols[left])
            merged = symbols[left] = symbols[left] + symbols[right]
            symbols[right], pair_rank[right] = "", None
            before, after = previous[left], left + len(merged)
            previous[after] = left
            rank = pair_rank[left] = rank_of(merged + separator + symbols[after]) if after < size else None
            if rank is not None:
                queue(left, rank)
            if before >= 0:
                rank = pair_rank[before] = rank_of(symbols[before] + separator + merged)
                if rank is not None:
                    queue(before, rank)
    return [symbol for symbol in symbols if symbol]
