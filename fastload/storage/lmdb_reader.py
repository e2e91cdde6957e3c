"""Key lookup in an LMDB 0.9 file with `pread`.

LMDB itself reads through a memory mapping, so a truncated file or a corrupt length ends the process with
SIGBUS. Its readers also register their PID in a table, and containers with equal PIDs collide there. This
reader maps nothing and takes no lock. A concurrent writer may reuse the pages of an old snapshot, so the
caller must verify the checksum of a value, and retry a failed lookup if the header has changed.
"""

import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from fastload.storage.records import BadRecordError

__all__ = ["Header", "Snapshot", "ValueLocation", "read_header"]

# The 64-bit layouts of MDB_meta, MDB_page and MDB_node in LMDB's mdb.c.
_META = struct.Struct("<16xII16xI44x6xH24xQQQQ")
_PAGE_HEADER = struct.Struct("<Q2xHH2x")  # Page number, flags, end of the array of node offsets.
_NODE = struct.Struct("<IHH")  # Value size, flags, key size. In a branch, the first two are a page number.
_MAGIC, _DATA_VERSION = 0xBEEFC0DE, 1
_P_BRANCH, _P_LEAF, _F_BIGDATA = 1, 2, 1
_MAX_DEPTH, _PAGE_SIZES = 32, frozenset(1 << exponent for exponent in range(9, 17))


class Header(NamedTuple):
    magic: int
    version: int
    page_size: int
    depth: int
    entry_count: int
    root_page: int
    last_page: int
    transaction_id: int

    @property
    def file_size(self) -> int:
        return (self.last_page + 1) * self.page_size


class ValueLocation(NamedTuple):
    offset: int
    size: int
    inline_data: bytes | None
    """The value itself, if it is stored in the leaf page that has just been read."""


def read_header(descriptor: int) -> Header:
    """Return the newer of the two meta pages. Raise BadRecordError if either is invalid."""
    first = _read_meta_page(descriptor, 0)
    second = _read_meta_page(descriptor, first.page_size)
    return second if second.transaction_id > first.transaction_id else first


class Snapshot:
    """The B+ tree that `header` describes. Branch pages are cached. Methods raise BadRecordError."""

    def __init__(self, descriptor: int, header: Header) -> None:
        self.descriptor, self.header = descriptor, header
        self._file_size = os.fstat(descriptor).st_size
        self._branch_pages: dict[int, tuple[bytes, memoryview]] = {}

    def locate_value(self, key: bytes) -> ValueLocation | None:
        """Return None if the tree does not contain `key`."""
        if not self.header.depth:
            return None
        try:
            page_number = self.header.root_page
            for _ in range(self.header.depth - 1):
                page, node_offsets = self._read_branch_page(page_number)
                page_number = _get_child_page(page, _search_page(page, node_offsets, key))
            page, node_offsets = self._read_page(page_number, _P_LEAF)
            node_offset = _search_page(page, node_offsets, key)
            size, flags, key_size = _NODE.unpack_from(page, node_offset)
        except (IndexError, struct.error) as error:
            raise BadRecordError(f"LMDB page {page_number} is corrupt", "tree") from error
        start = node_offset + _NODE.size + key_size
        if page[start - key_size : start] != key:
            return None
        if not flags & _F_BIGDATA:
            return ValueLocation(page_number * len(page) + start, size, page[start : start + size])
        offset = int.from_bytes(page[start : start + 8], "little") * len(page) + _PAGE_HEADER.size
        self._check_range(offset, size)
        return ValueLocation(offset, size, None)

    def iterate_keys(self) -> Iterator[bytes]:
        page_numbers = [self.header.root_page] if self.header.depth else []
        try:
            for _ in range(self.header.depth - 1):
                branches = map(self._read_branch_page, page_numbers)
                page_numbers = [_get_child_page(page, node) for page, nodes in branches for node in nodes]
            for page_number in page_numbers:
                page, node_offsets = self._read_page(page_number, _P_LEAF)
                for offset in node_offsets:
                    yield page[offset + _NODE.size :][: _NODE.unpack_from(page, offset)[2]]
        except struct.error as error:
            raise BadRecordError("a node of the LMDB tree is corrupt", "tree") from error

    def _read_branch_page(self, page_number: int) -> tuple[bytes, memoryview]:
        if page_number not in self._branch_pages:
            self._branch_pages[page_number] = self._read_page(page_number, _P_BRANCH)
        return self._branch_pages[page_number]

    def _read_page(self, page_number: int, expected_flags: int) -> tuple[bytes, memoryview]:
        """Return the page and the offsets of its nodes, in key order."""
        page_size = self.header.page_size
        self._check_range(page_number * page_size, page_size)
        page = os.pread(self.descriptor, page_size, page_number * page_size)
        if len(page) < page_size:
            raise BadRecordError(f"the file is truncated before LMDB page {page_number}", "truncated")
        stored_number, flags, end = _PAGE_HEADER.unpack_from(page)
        if stored_number != page_number or not flags & expected_flags or end % 2:
            raise BadRecordError(f"LMDB page {page_number} is corrupt", "tree")
        return page, memoryview(page)[_PAGE_HEADER.size : end].cast("H")

    def _check_range(self, offset: int, size: int) -> None:
        if offset + size > self._file_size:
            raise BadRecordError(
                f"the data ends at byte {offset + size} of a file of {self._file_size} bytes", "truncated"
            )


def _read_meta_page(descriptor: int, offset: int) -> Header:
    data = os.pread(descriptor, _META.size, offset)
    if len(data) < _META.size:
        raise BadRecordError("the file is truncated within its LMDB header", "truncated")
    header = Header._make(_META.unpack(data))
    if (
        (header.magic, header.version) != (_MAGIC, _DATA_VERSION)
        or header.page_size not in _PAGE_SIZES
        or header.depth > _MAX_DEPTH
    ):
        raise BadRecordError("the file has no valid LMDB 0.9 header", "tree")
    return header


def _search_page(page: bytes, node_offsets: memoryview, key: bytes) -> int:
    """Return the offset of the last node whose key is at most `key`, or else of the first node."""
    low, high = 0, len(node_offsets) - 1
    while low < high:
        middle = (low + high + 1) >> 1
        start = node_offsets[middle] + 8  # The node's header ends with the key size.
        if page[start : start + page[start - 2] + (page[start - 1] << 8)] <= key:
            low = middle
        else:
            high = middle - 1
    return node_offsets[low]


def _get_child_page(page: bytes, node_offset: int) -> int:
    low_bits, high_bits, _ = _NODE.unpack_from(page, node_offset)
    return int(low_bits | high_bits << 32)
