"""Hopper's copy engine and tensor cores, for `staged` functions.

One thread of a block asks the copy engine for tiles of matrices, a stage at a time, in a ring of stages in
shared memory. Groups of four warps multiply what arrives, and release each stage.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

from ops.backend.codegen.bit_ops import Word, emit, only_if
from ops.backend.layout import POOL, TENSOR_MAP
from ops.backend.runtime.tma_tiles import TmaTile

# The threads of a group of four warps.
GROUP = 128
_TYPES = {torch.float16: "f32.f16.f16", torch.bfloat16: "f32.bf16.bf16", torch.int8: "s32.s8.s8"}
_SEND = "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"


class StageRing:
    """Every thread of the cluster makes it, then calls `publish_barriers`, and ends with `close`.

    Tile `n` is of the kernel's tensor map `n`. Order them so that each swizzled one starts at a multiple of
    1024 bytes.
    """

    def __init__(
        self, thread: Word, tma_tiles: Sequence[TmaTile], stages: int, readers: int, cluster: int
    ) -> None:
        """`readers` is the number of warps in a block that read each stage."""
        self._builder, self._panels, self._stages, self._cluster = thread.builder, tma_tiles, stages, cluster
        [self._pool] = emit(self._builder, f"mov.u32 $0, {POOL};", results=1)
        self._full = self._pool + stages * sum(tma_tile.size for tma_tile in tma_tiles)
        self._empty = self._full + 8 * stages
        self.end = self._empty + 8 * stages  # of its shared memory
        # A stage and a phase. With a pair of their own, ptxas sees that a reading warp's lanes agree on it.
        self._filling, self._reading = (
            [cgutils.alloca_once_value(self._builder, thread.constant(0).value) for _ in range(2)]
            for _ in range(2)
        )
        with only_if(thread.below(stages)):
            for barriers, count in ((self._full, 1), (self._empty, readers * cluster)):
                self._emit(f"mbarrier.init.shared::cta.b64 [$0], {count};", barriers + thread * 8)

    def fill(self, corners: Sequence[tuple[Word, Word]], rank: Word) -> None:
        """For one thread. Fetches each TMA tile from its (row, byte), once the next stage is free."""
        stage = self._wait(self._filling, self._empty, 1)
        full, size = self._full + stage * 8, sum(tma_tile.size for tma_tile in self._panels)
        self._emit(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};", full)
        for number, (tma_tile, start, (row, byte)) in enumerate(
            zip(self._panels, self._starts(stage), corners, strict=True)
        ):
            skipped = rank * (tma_tile.rows // tma_tile.sharers % tma_tile.rows)
            code = _with_map(number, _copy_code(tma_tile))
            for along in range(0, tma_tile.row_bytes, tma_tile.width):
                target = start + skipped * tma_tile.width + tma_tile.offset(along)
                self._emit(code, target, (byte + along) // tma_tile.unit, row + skipped, full)
        self._advance(self._filling)

    def prefetch_maps(self) -> None:
        for number in range(len(self._panels)):
            self._emit(_with_map(number, "prefetch.tensormap [map];"))

    def acquire(self) -> list[Word]:
        """Waits for the next stage, and gives the address of each TMA tile."""
        return self._starts(self._wait(self._reading, self._full, 0))

    def release(self, lane: Word) -> None:
        """For a whole warp that has done with the stage that it took."""
        empty = self._empty + self._read(self._reading[0]) * 8
        with only_if(lane.below(self._cluster)):
            if self._cluster == 1:
                self._emit("mbarrier.arrive.shared::cta.b64 _, [$0];", empty)
            else:
                self._emit(
                    "mbarrier.arrive.shared::cluster.b64 _, [$0];",
                    empty.ptx("mapa.shared::cluster.u32", lane),
                )
        self._advance(self._reading)

    def close(self) -> None:
        """A block must outlast what its neighbours send to it."""
        if self._cluster > 1:
            self._emit("barrier.cluster.arrive; barrier.cluster.wait;")

    def _wait(self, place: Sequence[Any], barriers: Word, ahead: int) -> Word:
        stage, phase = map(self._read, place)
        _wait_for_phase(barriers + stage * 8, phase ^ ahead)
        return stage

    def _advance(self, place: Sequence[Any]) -> None:
        stage, phase = map(self._read, place)
        wraps = stage.constant(1).unless(stage ^ self._stages - 1)
        self._builder.store((stage + 1).unless(wraps).value, place[0])
        self._builder.store((phase ^ wraps).value, place[1])

    def _starts(self, stage: Word) -> list[Word]:
        sizes = [tma_tile.size for tma_tile in self._panels]
        return [
            self._pool + stage * size + self._stages * sum(sizes[:place]) for place, size in enumerate(sizes)
        ]

    def _read(self, slot: Any) -> Word:
        return Word(self._builder, self._builder.load(slot))

    def _emit(self, code: str, *sources: Word) -> None:
        emit(self._builder, code, *sources)


class Sums:
    """A group's 64 x `columns` accumulators. They are registers named in PTX, which no compiler pass copies.

    Thread `4q + t` of warp `w` has, as numbers `4j` to `4j + 3`, rows `16w + q` and then `16w + q + 8` of
    columns `8j + 2t` and `8j + 2t + 1`. Make it before any branch or loop.
    """

    def __init__(self, builder: Any, name: str, columns: int) -> None:
        self._builder, self._columns = builder, columns
        self._names = [f"{name}{number}" for number in range(columns // 2)]
        emit(builder, f".reg .b32 {name}<{len(self._names)}>;")

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, number: int) -> Word:
        return emit(self._builder, f"mov.b32 $0, {self._names[number]};", results=1)[0]

    def clear(self) -> None:
        emit(self._builder, " ".join(f"mov.b32 {name}, 0;" for name in self._names))

    def add_scaled(self, other: "Sums", factors: Sequence[Word]) -> None:
        """In float32, with a factor for each of the thread's two rows."""
        pairs = enumerate(zip(self._names, other._names, strict=True))
        code = " ".join(
            f"fma.rn.f32 {own}, {given}, ${number >> 1 & 1}, {own};" for number, (own, given) in pairs
        )
        emit(self._builder, code, *factors)

    def add(self, first: int, words: Sequence[Word], kind: str) -> None:
        names = self._names[first : first + len(words)]
        emit(
            self._builder,
            " ".join(f"add.{kind} {name}, {name}, ${n};" for n, name in enumerate(names)),
            *words,
        )

    def begin(self) -> None:
        """Comes after the operands' registers are written, and before a run of `multiply`."""
        emit(self._builder, "wgmma.fence.sync.aligned;")

    def multiply(
        self,
        dtype: torch.dtype,
        left: Sequence[Word],
        right: Word,
        positions: tuple[Word, int] | None = None,
        adds: bool = True,
    ) -> None:
        """Queues a product of 32 bytes of each row of `left` and the transpose of `right`, a descriptor.

        With `positions` and their selector, `left` is 2:4: a descriptor, or four registers. Without them it
        is the descriptor of a dense matrix's transpose.
        """
        sources = [*left, right, *(positions or ())[:1]]
        operands = ["$0" if len(left) == 1 else "{$0, $1, $2, $3}", f"${len(left)}"]
        if positions:
            operands += [f"${len(left) + 1}", str(positions[1])]
        operands.append(str(int(adds)))
        if dtype.is_floating_point:  # the signs, and which of the operands in shared memory are transposed
            operands += ["1", "1", *[str(int(not positions))] * (len(left) == 1), "0"]
        shape = f"m64n{self._columns}k{(64 if positions else 32) // dtype.itemsize}"
        opcode = f"wgmma.mma_async{'.sp' * bool(positions)}.sync.aligned.{shape}.{_TYPES[dtype]}"
        emit(self._builder, f"{opcode} {{{', '.join(self._names)}}}, {', '.join(operands)};", *sources)

    def finish(self) -> None:
        emit(self._builder, "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;")


class SplitSums:
    """Adds the `Sums` of a cluster's blocks up in its first block, once, and in order of rank.

    The others write to that block's shared memory. A barrier of the whole cluster would cost a microsecond.
    """

    BARRIER_BYTES = 16

    def __init__(self, thread: Word, address: Word, sums: Sums, threads: int, blocks: int) -> None:
        """Every thread makes it, before `publish_barriers`. The first `threads` of each block have sums."""
        self._sums, self._blocks, self._barrier = sums, blocks, address
        self._own, self._threads = address + self.BARRIER_BYTES + thread * 16, threads
        self._is_first = thread.below(1)
        with only_if(self._is_first):
            emit(thread.builder, "mbarrier.init.shared::cta.b64 [$0], 1;", address)

    @contextlib.contextmanager
    def in_the_first_block(self, rank: Word, kind: str) -> Iterator[None]:
        """A `with` block in which the sums are those of all, added as `kind`."""
        builder, sums, firsts = rank.builder, self._sums, range(0, len(self._sums), 4)
        with builder.if_else(rank.below(1).value) as (receiving, sending):
            with sending:
                own, barrier = (one.ptx("mapa.shared::cluster.u32", 0) for one in (self._own, self._barrier))
                for first in firsts:
                    code = f"{_SEND} [$0], {{$2, $3, $4, $5}}, [$1];"
                    place = own + ((rank - 1) * len(sums) + first) * 4 * self._threads
                    emit(builder, code, place, barrier, *(sums[first + k] for k in range(4)))
            with receiving:
                with only_if(self._is_first):
                    size = 4 * len(sums) * self._threads * (self._blocks - 1)
                    emit(
                        builder, f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};", self._barrier
                    )
                _wait_for_phase(self._barrier, rank.constant(0), ".acquire.cluster")
                for other, first in itertools.product(range(self._blocks - 1), firsts):
                    sums.add(
                        first,
                        read_shared(self._own + (other * len(sums) + first) * 4 * self._threads, 4),
                        kind,
                    )
                yield


def publish_barriers(builder: Any, blocks: int) -> None:
    """For every thread of a cluster of so many blocks, between making barriers and using them."""
    emit(builder, "fence.mbarrier_init.release.cluster;")
    emit(builder, "bar.sync 0;" if blocks == 1 else "barrier.cluster.arrive.relaxed; barrier.cluster.wait;")


def publish_to_the_first_group(builder: Any) -> None:
    """For that group of a block. Its threads and the tensor cores then see what it wrote to shared memory."""
    emit(builder, f"fence.proxy.async.shared::cta; bar.sync 1, {GROUP};")


@contextlib.contextmanager
def in_one_lane(warp: Word, number: int) -> Iterator[None]:
    """A `with` block for one thread of that warp. Unless it is elected, ptxas loops around each copy."""
    with only_if((warp ^ number).below(1)):
        code = "{ .reg .pred elected; elect.sync _|elected, -1; selp.b32 $0, 0, 1, elected; }"
        with only_if(emit(warp.builder, code, results=1)[0].below(1)):
            yield


def wait_for_the_kernel_ahead(builder: Any) -> None:
    """A kernel that `starts_early` may only prefetch global memory before this."""
    emit(builder, "griddepcontrol.wait;")


def let_the_next_kernel_start(builder: Any) -> None:
    """If that one `starts_early`."""
    emit(builder, "griddepcontrol.launch_dependents;")


def descriptor(tma_tile: TmaTile, address: Word, offset: int) -> Word:
    """Names to the tensor cores what starts `offset` bytes after `address`.

    A tile that is not swizzled is one row. They read seven more, each 16 bytes further on than the last.
    """
    mode, eight_rows = 0, 1
    if tma_tile.swizzled:
        mode, eight_rows = {128: 1, 64: 2, 32: 3}[tma_tile.width], 8 * tma_tile.width // 16
    low = (address >> 4 & 0x3FFF) + (offset // 16 | eight_rows << 16)
    kind, code = (
        ir.FunctionType(ir.IntType(64), [low.value.type]),
        f"mov.b64 $0, {{$1, {mode << 30 | eight_rows}}};",
    )
    return Word(low.builder, low.builder.asm(kind, code, "=l,r", [low.value], False))


def swizzle(tma_tile: TmaTile, row: Word) -> Word:
    """A byte of `row` lies at this, exclusive-or its `TmaTile.offset`."""
    start = row * tma_tile.width
    return start | start >> 3 & tma_tile.width - 16


def read_shared(address: Word, count: int) -> list[Word]:
    """1, 2 or 4 words."""
    targets = f".v{count}.b32 {{{', '.join(f'${n}' for n in range(count))}}}" if count > 1 else ".b32 $0"
    return emit(address.builder, f"ld.shared{targets}, [${count}];", address, results=count)


def write_shared(address: Word, words: Sequence[Word]) -> None:
    """1, 2 or 4 words."""
    names = ", ".join(f"${n + 1}" for n in range(len(words)))
    operands = f".v{len(words)}.b32 [$0], {{{names}}}" if len(words) > 1 else ".b32 [$0], $1"
    emit(address.builder, f"st.shared{operands};", address, *words)


def transposed(pair: Word) -> Word:
    """Lane `4q + t` holds elements `2t` and `2t + 1` of row `q` of an 8x8 matrix of 16-bit elements."""
    return emit(pair.builder, "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", pair, results=1)[0]


def _wait_for_phase(barrier: Word, parity: Word, order: str = "") -> None:
    code = f"$$again: mbarrier.try_wait.parity{order}.shared::cta.b64 done, [$0], $1; @!done bra $$again;"
    emit(barrier.builder, f"{{ .reg .pred done; {code} }}", barrier, parity)


def _copy_code(tma_tile: TmaTile) -> str:
    before, operands = "", "[$0], [map, {$1, $2}], [$3]"
    opcode = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    if tma_tile.sharers > 1:
        opcode, operands = f"{opcode}.multicast::cluster", f"{operands}, {2**tma_tile.sharers - 1}"
    if tma_tile.is_read_once:
        before = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "
        opcode, operands = f"{opcode}.L2::cache_hint", f"{operands}, policy"
    return f"{before}{opcode} {operands};"


def _with_map(number: int, code: str) -> str:
    return f"{{ .reg .b64 map; mov.b64 map, {TENSOR_MAP.format(number)}; cvta.param.u64 map, map; {code} }}"
