"""A batch of sequences, laid out padded, packed or paged, with rubbish in every unused place."""

import torch

from qmoe.formats import encode_hifloat8

CODERS = {
    "int8": torch.Tensor.char,
    "fp8": lambda t: t.to(torch.float8_e4m3fn),
    "hif8": encode_hifloat8,
    "bf16": torch.Tensor.bfloat16,
}


def _rubbish(shape, like):
    filler = torch.full(shape, torch.nan if like.is_floating_point() else 111.0)
    return filler.to(like.dtype)


class Layout:
    def __init__(self, query_counts, key_counts, packed, block_size):
        self.query_counts, self.key_counts = query_counts, key_counts
        self.packed, self.block_size, self.table = packed, block_size, None
        if block_size:
            width = max(key_counts) // block_size + 1
            self.blocks = len(key_counts) * width + 2
            self.table = torch.randperm(self.blocks)[2:].view(-1, width).int()
            for row, count in zip(self.table, key_counts, strict=True):
                row[-(-count // block_size) :] = 10**6

    def _unpaged(self, parts):
        if self.packed:
            return torch.cat([*parts, _rubbish((2, *parts[0].shape[1:]), parts[0])])
        longest = max(map(len, parts)) + 1
        return torch.stack(
            [torch.cat([p, _rubbish((longest - len(p), *p.shape[1:]), p)]) for p in parts]
        )

    def queries(self, parts):
        """One ``[length, ...]`` tensor for each sequence -> the op's argument."""
        return self._unpaged(parts)

    def keys(self, parts):
        if not self.block_size:
            return self._unpaged(parts)
        pages = _rubbish((self.blocks, self.block_size, *parts[0].shape[1:]), parts[0])
        for row, part in zip(self.table, parts, strict=True):
            for block, piece in zip(row, part.split(self.block_size), strict=False):
                if len(piece):
                    pages[block, : len(piece)] = piece
        return pages

    def split(self, result):
        """The op's result -> each sequence's rows, and the rows of the padding."""
        if self.packed:
            *parts, padding = result.split([*self.query_counts, 2])
            return parts, padding
        pairs = list(zip(result, self.query_counts, strict=True))
        return [rows[:n] for rows, n in pairs], torch.cat([rows[n:] for rows, n in pairs])

    @property
    def options(self):
        queries, keys = (
            torch.tensor(c, dtype=torch.int32) for c in (self.query_counts, self.key_counts)
        )
        return {
            "query_lengths": queries.cumsum(0) if self.packed else queries,
            "key_lengths": keys.cumsum(0) if self.packed and not self.block_size else keys,
            "block_table": self.table,
        }


def visible(i, queries, keys, causal):
    return max(i + 1 + keys - queries, 0) if causal else keys
