"""Hopper's barriers, copy engine and tensor cores. A copy or a product is done as soon as it is asked for."""

import struct
from dataclasses import dataclass

import numpy as np
import torch

WARP = 32
_MAP = struct.Struct("8q")
# Where an address in another block's shared memory keeps that block's rank, plus one.
_RANK = 24
_ELEMENTS = {"f16": torch.float16, "bf16": torch.bfloat16, "s8": torch.int8}


def tensor_map(device, address, sides, pitch, box, unit, swizzle, fetch):
    """Holds its callers to the driver's limits."""
    assert address
    assert (address % 16, pitch % 16, box[0] * unit % 16) == (0, 0, 0)
    assert min(sides) > 0
    assert max(box) <= 256
    assert swizzle in (0, box[0] * unit)
    return _MAP.pack(address, sides[0] * unit, sides[1], pitch, box[0] * unit, box[1], unit, swizzle)


def _swizzled(addresses, width):
    return addresses ^ addresses >> 3 & width - 16 if width else addresses


@dataclass
class Barrier:
    count: int
    arrived: int = 0
    awaited_bytes: int = 0
    phase: int = 0


class Hopper:
    """A part of `Machine`."""

    def __init__(self, maps):
        self._maps, self._barriers, self._ended = maps, {}, False

    def _a_phase_ended(self):
        ended, self._ended = self._ended, False
        return ended

    def _addresses(self, operand, threads):
        """Indices into all the blocks' shared memory."""
        given, blocks = (
            self._get(operand.strip("[]"), "u32", threads).astype(np.int64),
            threads // self._threads,
        )
        rank = given >> _RANK
        blocks = np.where(rank, blocks - blocks % self._program.cluster + rank - 1, blocks)
        return blocks * self._program.shared_bytes + given % 2**_RANK

    def _has_passed(self, operands, threads):
        addresses, places = np.unique(self._addresses(operands[1], threads), return_inverse=True)
        phases = np.array([self._barriers[address].phase for address in addresses])[places]
        return phases % 2 != self._get(operands[2], "u32", threads)

    def _change(self, address, arrivals, awaited_bytes):
        barrier = self._barriers[address]
        barrier.arrived += arrivals
        barrier.awaited_bytes += awaited_bytes
        assert barrier.arrived <= barrier.count
        if barrier.arrived == barrier.count and not barrier.awaited_bytes:
            barrier.arrived, barrier.phase, self._ended = 0, barrier.phase + 1, True

    def _mbarrier(self, words, operands, threads):
        if words[1] == "init":
            self._barriers |= {
                one: Barrier(int(operands[1])) for one in self._addresses(operands[0], threads)
            }
        elif words[1] == "arrive":
            for address in self._addresses(operands[1], threads):
                self._change(address, 1, int(operands[2]) if "expect_tx" in words else 0)
        else:
            self._set(operands[0], np.ones(len(threads), bool), threads)

    def _elect(self, words, operands, threads):
        self._set(operands[0].partition("|")[2], threads % WARP == 0, threads)

    def _mapa(self, words, operands, threads):
        address, rank = (self._get(one, "u32", threads) for one in operands[1:])
        self._set(operands[0], address | rank + 1 << _RANK, threads)

    def _cp(self, words, operands, threads):
        address, row_bytes, rows, pitch, width, height, unit, swizzle = _MAP.unpack(self._maps[self._map])
        held, _ = self._memory.find(np.array([address]), (rows - 1) * pitch + row_bytes)
        skipped, pool = address - held.ctypes.data, self._program.shared_bytes
        matrix = np.lib.stride_tricks.as_strided(held[skipped:], (rows, row_bytes), (pitch, 1))
        to_all = "multicast::cluster" in words
        corners = (self._get(one, "s32", threads) for one in operands[2])
        targets, barriers = (self._addresses(operands[place], threads) for place in (0, 3))
        for target, barrier, across, down in zip(targets, barriers, *corners, strict=True):
            box, found = np.zeros((height, width), np.uint8), matrix[down:, across * unit :][:height, :width]
            box[: len(found), : found.shape[1]] = found
            block, offset = divmod(target, pool)
            assert not offset % 128
            assert offset + box.size <= pool
            first = block - block % self._program.cluster
            ranks = [rank for rank in range(16) if to_all and int(operands[4]) >> rank & 1]
            for one in [first + rank for rank in ranks] or [block]:
                self._shared[one * pool + _swizzled(offset + np.arange(box.size), swizzle)] = box.ravel()
                self._change(one * pool + barrier % pool, 0, -box.size)

    def _movmatrix(self, words, operands, threads):
        matrices = self._get(operands[1], "b32", threads).view(np.uint16).reshape(-1, 8, 8)
        self._set(operands[0], matrices.transpose(0, 2, 1).reshape(-1).view(np.uint32), threads)

    def _wgmma(self, words, operands, threads):
        if words[1] != "mma_async":
            return
        (names, left, right, *rest), dtype, sparse = operands, _ELEMENTS[words[-1]], words[2] == "sp"
        warps, columns, kind = threads[::WARP], 2 * len(names), words[-3]
        if isinstance(left, list):  # registers go down, then across
            held = np.stack([self._get(name, "b32", threads) for name in left], 1).reshape(-1, 8, 4, 2, 2)
            a = np.ascontiguousarray(held.transpose(0, 4, 1, 3, 2)).reshape(-1, 16, 8).view(np.uint8)
        elif not sparse and rest[-2] == "1":
            a = self._operand(left, warps, 16, 128).view(np.uint16).transpose(0, 2, 1)
            a = np.ascontiguousarray(self._own_rows(a, warps)).view(np.uint8)
        else:
            a = self._own_rows(self._operand(left, warps, 64, 32), warps)
        a, b = (
            torch.from_numpy(one).view(dtype).double()
            for one in (a, self._operand(right, warps, columns, 64 if sparse else 32))
        )
        if sparse:
            places = self._places(self._get(rest[0], "b32", threads), int(rest[1]), dtype.itemsize)
            a = torch.zeros(len(a), 16, b.shape[2], dtype=a.dtype).scatter_(2, torch.from_numpy(places), a)
        sums = (a @ b.mT).view(-1, 2, 8, columns // 8, 4, 2).permute(3, 1, 5, 0, 2, 4).reshape(len(names), -1)
        for name, values in zip(names, sums.numpy(), strict=True):
            before = self._get(name, kind, threads)
            self._set(
                name, (values + before if rest[2 * sparse] == "1" else values).astype(before.dtype), threads
            )

    def _own_rows(self, tiles, warps):
        return tiles.reshape(len(warps), 4, 16, -1)[np.arange(len(warps)), warps % self._threads // WARP % 4]

    def _operand(self, descriptor, warps, rows, row_bytes):
        fields = self._get(descriptor, "u64", warps)
        start, leading, stride = (
            16 * (fields >> np.uint64(at) & np.uint64(0x3FFF)).astype(np.int64)[:, None, None]
            for at in (0, 16, 32)
        )
        width, row = {0: 0, 1: 128, 2: 64, 3: 32}[int(fields[0]) >> 62], np.arange(rows)[:, None]
        byte = np.arange(row_bytes)
        within = row % 8 * width + byte if width else row % 8 * 16 + byte // 16 * leading + byte % 16
        addresses = _swizzled(start + row // 8 * stride + within, width)
        assert addresses.max() < self._program.shared_bytes
        return self._shared[addresses + (warps // self._threads * self._program.shared_bytes)[:, None, None]]

    @staticmethod
    def _places(words, selector, itemsize):
        """The column of each kept value of each warp's 16 rows."""
        fields = (words[:, None] >> np.arange(0, 32, 2, dtype=np.uint32) & 3).astype(np.int64)
        if itemsize == 2:
            fields = fields.reshape(-1, 8, 2, 2, 2, 8)[:, :, selector].transpose(0, 3, 1, 2, 4)
        else:
            fields = fields.reshape(-1, 8, 2, 2, 16).transpose(0, 3, 1, 2, 4)
        fields = fields.reshape(len(fields), 16, -1)
        assert (fields[:, :, ::2] < fields[:, :, 1::2]).all(), "invalid positions"
        return fields + np.arange(fields.shape[2]) // 2 * 4
