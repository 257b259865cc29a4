"""Parses PTX, and steps all the threads of a grid through it together."""

import ctypes
import functools
import re
from typing import NamedTuple

import numpy as np

from ops.backend.layout import POOL
from tests.support.emulator import arithmetic
from tests.support.emulator.arithmetic import KINDS, as_bits, as_kind
from tests.support.emulator.hopper import WARP, Hopper

DONE = 2**31


class Instruction(NamedTuple):
    guard: str | None
    negated: bool
    words: tuple[str, ...]  # the opcode, split at its dots
    operands: list[str | list[str]]


class Program(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, int]
    shared: dict[str, int]  # the address of each array
    shared_bytes: int
    cluster: int


def parse(ptx, pool_bytes=0):
    body = re.sub(r"//.*", "", ptx)
    body = body[body.index("{", body.index(".entry")) :]
    instructions, labels, shared, size = [], {}, {POOL: 0}, pool_bytes
    for alignment, name, length in re.findall(r"\.shared \.align (\d+) \.b8 (\S+)\[(\d+)\]", ptx):
        shared[name] = -(-size // int(alignment)) * int(alignment)
        size = shared[name] + int(length)
    for text in body.split(";"):
        while found := re.match(r"\s+|[{}]|(\$\w+):", text):
            labels[found[1]], text = len(instructions), text[found.end() :]
        if text and not text.startswith("."):
            negated, guard, opcode, rest = re.match(r"(?:@(!?)(\S+)\s+)?(\S+)(.*)", text, re.DOTALL).groups()
            operands = [
                re.findall(r"[^\s,{}]+", one) if one.startswith("{") else one
                for one in re.findall(r"\{.*?\}|[^\s,]+", re.sub(r"\[(\w+), (\{.*?\})\]", r"\1, \2", rest))
            ]
            instructions.append(Instruction(guard, bool(negated), tuple(opcode.split(".")), operands))
    cluster = re.search(r"\.reqnctapercluster (\d+)", ptx)
    return Program(instructions, labels, shared, size, int(cluster[1]) if cluster else 1)


@functools.lru_cache(1024)
def _literal(text, kind, count):
    value = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
    return as_kind(np.full(count, value % 2**64, np.uint64), kind)


def _as_list(operand):
    return operand if isinstance(operand, list) else [operand]


class Memory:
    """The tensors whose addresses have been taken. They are kept, so that no two overlap by chance."""

    def __init__(self):
        self._tensors = {}

    def allow(self, tensor, address):
        if tensor.numel():
            elements = 1 + sum(
                (n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
            )
            self._tensors[address, address + elements * tensor.element_size()] = tensor

    def find(self, addresses, size):
        """The bytes of one tensor that holds all these accesses, and their offsets in it."""
        low, high = int(addresses.min()), int(addresses.max()) + size
        for start, stop in reversed(self._tensors):
            if start <= low and high <= stop:
                held = (ctypes.c_uint8 * (stop - start)).from_address(start)
                return np.frombuffer(held, np.uint8), addresses - start
        raise AssertionError(f"out of bounds: {low:#x} to {high:#x}")


class Machine(Hopper):
    def __init__(self, program, memory, blocks, threads, arguments, maps=()):
        assert blocks > 0
        assert not blocks % program.cluster
        super().__init__(maps)
        self._program, self._memory, self._threads = program, memory, threads
        self._arguments = np.frombuffer(arguments, np.uint64)
        self._count = blocks * threads
        block, thread = np.divmod(np.arange(self._count, dtype=np.uint64), np.uint64(threads))
        self._registers = {"%tid.x": thread, "%ctaid.x": block, "%nctaid.x": np.full_like(block, blocks)}
        self._running = self._span = None
        self._shared = np.full(blocks * program.shared_bytes, 0xFF, np.uint8)

    def run(self):
        """The threads that are furthest behind go first, so that those that have parted meet again."""
        places, (waiting, polling) = np.zeros(self._count, np.int64), np.zeros((2, self._count), bool)
        stops = set(self._program.labels.values()) | {
            place
            for place, instruction in enumerate(self._program.instructions)
            if self._sync_width(instruction) or "try_wait" in instruction.words
        }
        with np.errstate(all="ignore"):
            while (place := int(np.where(waiting, DONE, places).min())) < DONE:
                here, instruction = places == place, self._program.instructions[place]
                if size := self._sync_width(instruction):
                    present = here if size == WARP else here | (places == DONE)
                    if instruction.words[0] == "bar" and len(instruction.operands) > 1:  # the first so many
                        present |= self._registers["%tid.x"] >= int(instruction.operands[1])
                    ready = here & present.reshape(-1, size).all(1).repeat(size)
                    waiting[here], here = ~ready[here], ready
                elif "try_wait" in instruction.words:
                    ready = here.copy()
                    ready[here] = self._has_passed(instruction.operands, np.flatnonzero(here))
                    waiting[here], polling[here], here = ~ready[here], ~ready[here], ready
                if here.any():
                    self._run_until_a_stop(place, np.flatnonzero(here), places, stops)
                    if self._a_phase_ended():
                        waiting &= ~polling
                        polling[:] = False
        assert not waiting.any(), "some threads never reach a shuffle or a barrier"

    def _sync_width(self, instruction):
        """How many threads must reach the instruction together."""
        words = instruction.words
        if words[0] in ("shfl", "movmatrix") or words[:2] == ("wgmma", "fence"):
            return WARP
        return {"bar": self._threads, "barrier": self._threads * self._program.cluster}.get(words[0])

    def _run_until_a_stop(self, place, threads, places, stops):
        # Mostly the threads are a range, and NumPy copies a slice many times faster than it gathers.
        first, last = threads[0], threads[-1]
        self._running, self._span = (
            threads,
            slice(first, last + 1) if last - first < len(threads) else threads,
        )
        while True:
            guard, negated, words, operands = self._program.instructions[place]
            active = threads if guard is None else threads[self._get(guard, "pred", threads) != negated]
            place += 1
            if words[0] in ("bra", "ret"):
                places[threads] = place
                places[active] = self._program.labels[operands[0]] if operands else DONE
                return
            if len(active):
                getattr(self, f"_{words[0]}", self._compute)(words, operands, active)
            if place in stops:
                places[threads] = place
                return

    def _get(self, operand, kind, threads):
        if operand[0] in "-0123456789":
            return _literal(operand, kind, len(threads))
        if operand in self._program.shared:
            return _literal(str(self._program.shared[operand]), kind, len(threads))
        return as_kind(self._register(operand)[self._span if threads is self._running else threads], kind)

    def _set(self, name, values, threads):
        self._register(name)[self._span if threads is self._running else threads] = as_bits(values)

    def _register(self, name):
        if name not in self._registers:
            self._registers[name] = np.full(self._count, 0xBAD0BAD0BAD0BAD0, np.uint64)
        return self._registers[name]

    def _compute(self, words, operands, threads):
        target, *sources = operands
        kinds = arithmetic.operand_kinds(words)
        values = [self._get(source, kind, threads) for source, kind in zip(sources, kinds, strict=False)]
        self._set(target, arithmetic.compute(words, *values), threads)

    def _mov(self, words, operands, threads):
        target, source = operands
        if target == "map":
            self._map = int(source.rpartition("_")[2])
        elif isinstance(source, list):
            parts = [self._get(one, f"b{int(words[1][1:]) // len(source)}", threads) for one in source]
            self._set(target, np.stack(parts, 1).view(KINDS[words[1]])[:, 0], threads)
        elif isinstance(target, list):
            parts = self._get(source, words[1], threads)[:, None].view(
                KINDS[f"b{int(words[1][1:]) // len(target)}"]
            )
            for name, part in zip(target, parts.T, strict=True):
                self._set(name, part, threads)
        else:
            self._set(target, self._get(source, words[1], threads), threads)

    def _bytes(self, words, operand, size, threads):
        """Memory as rows of `size` bytes, one starting at each byte, and each thread's row."""
        base, _, offset = operand[1:-1].partition("+")
        addresses = self._get(base, "s64", threads) + int(offset or 0)
        assert not (addresses % size).any(), f"misaligned {'.'.join(words)}"
        if "shared::cluster" in words:
            held, offsets = self._shared, self._addresses(base, threads) + int(offset or 0)
        elif "shared" in words:
            addresses, limit = addresses % 2**32, self._program.shared_bytes
            assert addresses.max() + size <= limit, "out of the bounds of shared memory"
            held, offsets = self._shared, addresses + threads // self._threads * limit
        else:
            held, offsets = self._memory.find(addresses, size)
        return np.ndarray((len(held) - size + 1, size), np.uint8, held, strides=(1, 1)), offsets

    def _ld(self, words, operands, threads):
        names = _as_list(operands[0])
        if "param" in words:
            place, _, offset = operands[1][:-1].rpartition("_")[2].partition("+")
            loaded = self._arguments.view(np.uint8)[8 * int(place) + int(offset or 0) :].view(
                KINDS[words[-1]]
            )[:1, None]
        else:
            held, indices = self._bytes(words, operands[1], len(names) * KINDS[words[-1]].itemsize, threads)
            loaded = held[indices].view(KINDS[words[-1]])
        for name, values in zip(names, loaded.T, strict=True):
            self._set(name, values, threads)

    def _st(self, words, operands, threads):
        values = np.stack([self._get(name, words[-1], threads) for name in _as_list(operands[1])], 1)
        held, indices = self._bytes(words, operands[0], values[0].nbytes, threads)
        held[indices] = values.view(np.uint8)
        for barrier in self._addresses(operands[2], threads) if "async" in words else ():
            self._change(barrier, 0, -values[0].nbytes)

    def _atom(self, words, operands, threads):
        assert words[-2:] == ("add", "u64")
        held, indices = self._bytes(words, operands[1], 8, threads)
        np.add.at(held.view(np.uint64)[:, 0], indices, self._get(operands[2], "u64", threads))

    def _prefetch(self, words, operands, threads):
        if words[1] != "tensormap":
            self._bytes(words, operands[0], 1, threads)

    def _bar(self, words, operands, threads):
        """`run` has done the waiting."""

    _barrier = _fence = _griddepcontrol = _createpolicy = _bar

    def _shfl(self, words, operands, threads):
        (target, _, exists), lanes = operands[0].partition("|"), threads % WARP
        given = self._get(operands[2], "s32", threads) % WARP
        sources = {"idx": given, "up": lanes - given}[words[2]]
        self._set(
            target,
            self._get(operands[1], "b32", threads - lanes + np.where(sources < 0, lanes, sources)),
            threads,
        )
        if exists:
            self._set(exists, sources >= 0, threads)
