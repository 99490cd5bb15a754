"""Pair merging, the step that byte-level BPE and SentencePiece share."""

from collections.abc import Mapping, Sequence
from heapq import heapify, heappop, heappush
from itertools import pairwise

_POSITION_BITS = 32


def rank_merges(merges: Sequence[str]) -> dict[str, int]:
    # Built backwards, so that a repeated merge keeps its first rank.
    return dict(zip(reversed(list(merges)), reversed(range(len(merges))), strict=True))


def merge_pairs(word: str, ranks: Mapping[str, int], separator: str) -> list[str]:
    """Starting from characters, joins the neighbours of lowest rank, leftmost first, until no pair has a rank.

    A pair's key in `ranks` is left + separator + right. A heap keeps a word of a million characters from taking
    quadratic time. Every list here is indexed by the position at which a symbol starts.
    """
    size, rank_of, mask = len(word), ranks.get, (1 << _POSITION_BITS) - 1
    symbols = list(word)
    previous = list(range(-1, size))
    pair_rank = [*map(rank_of, map(separator.join, pairwise(word))), None]
    queue = [rank << _POSITION_BITS | left for left, rank in enumerate(pair_rank) if rank is not None]
    heapify(queue)
    while queue:
        entry = heappop(queue)
        left = entry & mask
        if pair_rank[left] != entry >> _POSITION_BITS:
            continue  # one of the two has merged since this was queued
        right = left + len(symbols[left])
        merged = symbols[left] = symbols[left] + symbols[right]
        symbols[right], pair_rank[right] = "", None
        before, after = previous[left], left + len(merged)
        previous[after] = left
        rank = pair_rank[left] = rank_of(merged + separator + symbols[after]) if after < size else None
        if rank is not None:
            heappush(queue, rank << _POSITION_BITS | left)
        if before >= 0:
            rank = pair_rank[before] = rank_of(symbols[before] + separator + merged)
            if rank is not None:
                heappush(queue, rank << _POSITION_BITS | before)
    return [symbol for symbol in symbols if symbol]
