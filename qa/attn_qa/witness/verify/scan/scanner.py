"""Launch the scans of one GPU, and hear later of those that found something."""

from __future__ import annotations

import ctypes
import itertools
import struct
import threading
import time
from collections.abc import Callable

from torch import Tensor

from .driver import THREADS, Driver
from .plan import MOST_ADDRESSES, MOST_OPERANDS, PACKED_BYTES, Incident, Plan

Listener = Callable[[Incident], object]

# A scan's blocks meet in a slot. A graph's call keeps its own.
_EAGER_SLOTS, _GRAPH_SLOTS = 2**13, 2**15
# As in kernel.cu, in words of 8 bytes:
_BOARD_HEAD, _SLOT, _MAILBOX_HEAD, _INCIDENT, _INCIDENTS = 3, 5, 1, 4 + MOST_OPERANDS, 1024
MOST_SPANS = 24
NO_SPANS = bytes(8 * (1 + 3 * MOST_SPANS))
_VECTORS_IN_A_BLOCK, _BLOCKS_ON_A_MULTIPROCESSOR, _FEWEST_BLOCKS_IN_A_GRAPH = 4 * THREADS, 2, 32
# By the number of its addresses, a `Scan`.
_SCANS = [
    struct.Struct(f"{len(NO_SPANS)}s{PACKED_BYTES}s{3 + count}Q{8 * (MOST_ADDRESSES - count)}x")
    for count in range(MOST_ADDRESSES + 1)
]


class Scanner:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.expected = 0  # How many scans have been sent, in graphs too.
        self._board = driver.zeros_on_device(8 * (_BOARD_HEAD + _SLOT * (_EAGER_SLOTS + _GRAPH_SLOTS)))
        words = _MAILBOX_HEAD + _INCIDENT * _INCIDENTS
        self._mailbox = driver.zeros_on_host(8 * words)
        self._mail = memoryview((ctypes.c_uint64 * words).from_address(self._mailbox)).cast("B").cast("Q")
        self._listeners: dict[int, Listener] = {}  # By slot.
        self._numbers = [0] * _EAGER_SLOTS  # Of their calls.
        self._eager_slots = itertools.cycle(range(_EAGER_SLOTS))
        self._graph_slots = iter(range(_EAGER_SLOTS, _EAGER_SLOTS + _GRAPH_SLOTS))
        self._released: list[int] = []
        self._most_blocks = driver.multiprocessors * _BLOCKS_ON_A_MULTIPROCESSOR
        self._reading = threading.Lock()

    def scan(self, plan: Plan, tensors: list[Tensor], listener: Listener, number: int) -> None:
        if self._mail[0]:
            self.read_mail()
        slot = next(self._eager_slots)
        self._listeners[slot], self._numbers[slot] = listener, number
        self._launch(plan, tensors, slot, NO_SPANS, 1)
        self.expected += 1

    def capture(self, plan: Plan, tensors: list[Tensor], listener: Listener, spans: bytes) -> int | None:
        """Adds the scan to the graph that is being captured, and returns its slot. None if all are taken."""
        if (slot := next(self._graph_slots, None)) is None:
            if not self._released:
                return None
            slot = self._released.pop()
        self._listeners[slot] = listener
        self._launch(
            plan, tensors, slot, spans, _FEWEST_BLOCKS_IN_A_GRAPH
        )  # They may have a snapshot to take.
        return slot

    def release(self, slot: int) -> None:
        self._released.insert(0, slot)  # Its last scans may still be under way.

    def arm(self, slot: int, staging: int) -> None:
        """From here on in the stream, that slot's scan takes a snapshot. An address of 0 ends that."""
        self.driver.launch("attn_qa_arm", 1, struct.pack("3Q", self._board, slot, staging))

    def sum(self, spans: bytes, sums: int) -> None:
        self.driver.launch("attn_qa_sum", self._most_blocks, spans + struct.pack("Q", sums))

    def read_mail(self) -> None:
        mail = self._mail
        if not mail[0] and not self._reading.locked():
            return
        with self._reading:  # Whoever comes second waits until all has been told.
            mail[0] = 0
            numbers = mail[_MAILBOX_HEAD::_INCIDENT].tolist()
            for _, index in sorted((number, index) for index, number in enumerate(numbers) if number):
                start = _MAILBOX_HEAD + index * _INCIDENT
                _, slot, run, fault, *peaks = mail[start : start + _INCIDENT].tolist()
                mail[start] = 0
                run = self._numbers[slot] if slot < _EAGER_SLOTS else run
                self._listeners[slot](Incident(run, fault, peaks))

    def progress(self) -> tuple[int, float]:
        """How many scans have ended, and the seconds that they took on the GPU."""
        finished, nanoseconds = struct.unpack("2Q", self.driver.read(self._board, 16))
        return finished, nanoseconds / 1e9

    def finish(self, patience: float) -> bool:
        """Waits until all scans have ended, or until none has for `patience` seconds."""
        last, deadline = -1, 0.0
        while (finished := self.progress()[0]) < self.expected:
            if finished > last:
                last, deadline = finished, time.monotonic() + patience
            elif time.monotonic() > deadline:
                break
            time.sleep(0.001)
        self.read_mail()
        return finished >= self.expected

    def _launch(self, plan: Plan, tensors: list[Tensor], slot: int, spans: bytes, fewest_blocks: int) -> None:
        blocks = plan.answer_vectors // _VECTORS_IN_A_BLOCK + 1
        if blocks > self._most_blocks:
            blocks = self._most_blocks
        if blocks < fewest_blocks:
            blocks = fewest_blocks
        addresses = map(Tensor.data_ptr, tensors)
        argument = _SCANS[len(tensors)].pack(spans, plan.packed, self._board, self._mailbox, slot, *addresses)
        self.driver.launch("attn_qa_scan", blocks, argument)
