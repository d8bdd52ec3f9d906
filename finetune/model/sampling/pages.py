"""The key-value cache, in pages of one token that are taken as needed and shared by equal prefixes.

A page is found by the page before it and its token, so the pages form a tree of all that has been read. A page that no
sequence holds stays in that tree until its room is needed. A conversation's next turn thus finds its earlier ones.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

SCRATCH = 0
"""The page that takes what nobody reads. It also stands before each sequence's first page."""
_FEWEST = 1024


class Pages:
    def __init__(self) -> None:
        self.size = 1
        self._holders = [0]
        """For each page, how many sequences hold it."""
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Those that are filled and not held, from the longest unused. A page always comes before its parent."""
        self._page_of: dict[tuple[int, int], int] = {}
        self._key_of: dict[int, tuple[int, int]] = {}
        self._tables: dict[nn.Module, Tensor] = {}
        self._gathered = torch.empty(0)

    @property
    def held(self) -> int:
        return self.size - 1 - len(self._free) - len(self._idle)

    def find(self, before: int, token: int) -> int | None:
        return self._page_of.get((before, token))

    def hold(self, page: int) -> None:
        self._holders[page] += 1
        self._idle.pop(page, None)

    def take(self, before: int, token: int, most: int) -> int:
        """A page that the next pass must fill. The cache doubles when it is full, as far as `most` allows."""
        if not (self._free or self._idle):
            doubled = min(max(2 * self.size, _FEWEST), most + 1)
            self.reserve(doubled if doubled > self.size else self.size + _FEWEST)
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of[page]]
        self._page_of[before, token] = page
        self._key_of[page] = (before, token)
        self._holders[page] = 1
        return page

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._idle[page] = None

    def reserve(self, size: int) -> None:
        if size > self.size:
            self._free += reversed(range(self.size, size))
            self._holders += [0] * (size - self.size)
            self.size = size

    def table(self, layer: nn.Module, width: int, like: Tensor) -> Tensor:
        """[pages, width]: one layer's keys for every head, and then its values. Tables grow one at a time."""
        table = self._tables.get(layer)
        if table is None or len(table) < self.size:
            grown = like.new_zeros(self.size, width)
            if table is not None:
                grown[: len(table)] = table
            table = self._tables[layer] = grown
        return table

    def gather(self, table: Tensor, pages: Tensor) -> Tensor:
        """These rows of the table, until the next call. New memory would cost a CPU more than the copy does."""
        size = len(pages) * table.shape[1]
        buffer = self._gathered
        if len(buffer) < size or (buffer.device, buffer.dtype) != (table.device, table.dtype):
            buffer = self._gathered = table.new_empty(size + size // 2)
        return torch.index_select(table, 0, pages, out=buffer[:size].view(len(pages), -1))
