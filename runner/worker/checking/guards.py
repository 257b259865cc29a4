"""Guard zones: known bytes after a tensor's last element, which no kernel may write or depend on."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from runner.worker import torch_private
from runner.worker.checking.closeness import Mismatch

GUARD_BYTES = 4096
# In every float format these are NaN, a huge number and its negative. Checks take them in turn, since
# `max` and comparisons can hide any one of them.
PATTERNS = (0xFF, 0x7B, 0xFB)
_OUTPUT_PATTERN = 0xA5
# Growing a tensor that has been filled copies it. Workspaces are kept until the call ends, up to as much.
MOST_BYTES = 1 << 28


def end_of(tensor: Tensor) -> int:
    """The bytes of its storage up to its last element's."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(tensor.storage_offset()) + last + 1) * tensor.element_size()


def zone(storage: UntypedStorage, start: int) -> Tensor:
    size = min(GUARD_BYTES, storage.nbytes() - start)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, start, (size,), (1,))


def grown(storage: UntypedStorage, end: int) -> bool:
    """Adds a zone to a storage that ends at `end`. Its tensors keep their offsets and their alignment."""
    if storage.nbytes() != end or not storage.resizable() or storage.device.type == "meta":
        return False
    storage.resize_(end + GUARD_BYTES)
    return True


class ArgumentZones:
    """A zone after the last argument in each storage.

    A storage that ends there is grown. In one that goes on, the bytes are someone's, and are only watched.
    """

    def __init__(self, tensors: Iterable[tuple[int, Tensor]], may_move: bool) -> None:
        """`tensors` come with their positions. Growing a storage moves it."""
        last: dict[int, tuple[int, int, UntypedStorage]] = {}
        for position, tensor in tensors:
            if (
                tensor.numel()
                and (end := end_of(tensor)) > last.get(id(storage := tensor.untyped_storage()), (0,))[0]
            ):
                last[id(storage)] = end, position, storage
        self._own: list[tuple[int, Tensor]] = []
        self._watched: list[tuple[int, Tensor, Tensor]] = []
        for end, position, storage in last.values():
            if may_move and grown(storage, end):
                self._own.append((position, zone(storage, end)))
            elif storage.nbytes() > end:
                self._watched.append((position, watched := zone(storage, end), watched.clone()))
        self._patterns = itertools.cycle(PATTERNS)
        self._pattern = PATTERNS[0]
        self.fill(self._pattern)

    def fill(self, pattern: int) -> None:
        self._pattern = pattern
        for _, own in self._own:
            own.fill_(pattern)
        for _, watched, saved in self._watched:
            watched.copy_(saved)

    def next_pattern(self) -> None:
        self.fill(next(self._patterns))

    def check(self) -> None:
        expected: list[tuple[int, Tensor, Any]] = [
            *((position, own, self._pattern) for position, own in self._own),
            *self._watched,
        ]
        for position, found, right in expected:
            if written := int((found != right).sum()):
                self.fill(self._pattern)
                raise Mismatch(f"it wrote {written} bytes past the end of argument {position}")

    @contextlib.contextmanager
    def zeroed(self) -> Iterator[bool]:
        usual = self._pattern
        self.fill(0)
        try:
            yield bool(self._own)
        finally:
            self.fill(usual)


@contextlib.contextmanager
def guarding_allocations() -> Iterator[None]:
    """Gives a zone to each tensor that torch allocates meanwhile. A write to one is a `Mismatch`."""
    zones: dict[int, tuple[Callable[[], UntypedStorage | None], int, str]] = {}
    workspaces: list[UntypedStorage] = []

    def on_operator(name: str, run: Callable[[], Any], given: list[Tensor]) -> Any:
        before = [(tensor, tensor.numel()) for tensor in given]
        storages = {id(tensor.untyped_storage()) for tensor in given}
        result = run()
        if name.startswith("set_"):  # its result has been given memory that was there already
            return result
        for tensor, count in before:
            if tensor.numel() != count:  # torch has resized it, perhaps into its zone
                zones.pop(id(tensor.untyped_storage()), None)
        is_blank = "empty" in name or "zeros" in name
        for tensor in _plain_tensors(result):
            storage, end = tensor.untyped_storage(), end_of(tensor)
            is_new = id(storage) not in storages and tensor.numel() and (is_blank or end <= MOST_BYTES)
            if (
                is_new
                and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
                and grown(storage, end)
            ):
                zone(storage, end).fill_(_OUTPUT_PATTERN)
                zones[id(storage)] = (
                    weakref.ref(storage),
                    end,
                    f"{tensor.dtype} tensor of shape {list(tensor.shape)}",
                )
                if is_blank and sum(map(len, workspaces)) + end <= MOST_BYTES:
                    workspaces.append(storage)
        return result

    with torch_private.watching_operators(
        lambda name, run, args: on_operator(name, run, _plain_tensors(args))
    ):
        yield
    for reference, end, what in zones.values():
        if (storage := reference()) is None or storage.nbytes() <= end:
            continue
        if written := int((zone(storage, end) != _OUTPUT_PATTERN).sum()):
            raise Mismatch(f"it wrote {written} bytes past the end of a {what} that it allocated")


def _plain_tensors(values: Any) -> list[Tensor]:
    tensors = (
        leaf for leaf in torch_private.tree_leaves(values) if type(leaf) in (Tensor, torch.nn.Parameter)
    )
    return [one for one in tensors if one.layout is torch.strided and not (one.is_nested or one.is_quantized)]
