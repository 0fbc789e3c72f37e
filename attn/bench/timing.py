"""Time contenders in turn, so that heat and clock speed fall on all alike."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping

import torch

from attn.bench.contenders import Contender
from attn.bench.records import AUTOMATIC, Trial

_BURST_SECONDS, _HOST_BURST_SECONDS = 0.005, 0.003
_LONGEST_BURST = 50  # calls; more could fill the launch queue, and the host would wait
_HOST_ROUNDS = 2  # times as many, since they are short and the host is noisy
_OPEN_ROUNDS = 7  # after these, only those who are close to the fastest go on
_CLOSE = 1.15


def interleave(
    contenders: Mapping[str, Contender], rounds: int, device: torch.device, trial: Trial
) -> dict[str, list[float]]:
    """Each one's microseconds a call, round by round."""

    def burst(name: str, calls: int) -> Callable[[], float]:
        if trial.on_host or trial.small or device.type != "cuda":
            return _host_burst(contenders[name], calls, device, waits=not trial.on_host)
        return _gpu_burst(contenders[name], calls)

    seconds = _HOST_BURST_SECONDS if trial.on_host else _BURST_SECONDS
    calls = {name: max(1, min(_LONGEST_BURST, round(seconds / burst(name, 1)()))) for name in contenders}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    shuffler = random.Random(0)

    def play(players: Iterable[str], count: int) -> None:
        names = list(players)
        turns = [name for _ in range(count) for name in shuffler.sample(names, len(names))]
        for name, read in [(name, burst(name, calls[name])) for name in turns]:
            times[name].append(1e6 * read())

    if trial.on_host:
        play(contenders, _HOST_ROUNDS * rounds)
        return times
    play(contenders, min(rounds, _OPEN_ROUNDS))
    medians = {name: statistics.median(each) for name, each in times.items()}
    close = (name for name in medians if name == AUTOMATIC or medians[name] <= _CLOSE * min(medians.values()))
    play(close, rounds - _OPEN_ROUNDS)
    return times


def take_turns(
    contenders: Mapping[str, Callable[[int], object]], rounds: int, device: torch.device
) -> dict[str, list[float]]:
    """Each one's microseconds in rounds 1 to `rounds` of a loop, by the clock, until the GPU has finished."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    shuffler = random.Random(0)
    for number in range(1, rounds + 1):
        for name in shuffler.sample(list(contenders), len(contenders)):
            synchronize(device)
            start = time.perf_counter()
            contenders[name](number)
            synchronize(device)
            times[name].append(1e6 * (time.perf_counter() - start))
    return times


def peak_bytes(contender: Contender, device: torch.device) -> int | None:
    """The most that one call holds beyond its inputs: results, copies and workspaces."""
    if device.type != "cuda":
        return None
    # As requested, not as allocated: the allocator may hand out a larger block that happens to be free.
    before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats(device)
    with contender.context():
        contender.run()
    return int(torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _gpu_burst(contender: Contender, calls: int) -> Callable[[], float]:
    """Its reading is taken later, so that the GPU never idles between contenders."""
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with contender.context():
        contender.run()
        start.record()
        for _ in range(calls):
            contender.run()
        stop.record()

    def read() -> float:
        stop.synchronize()
        return float(start.elapsed_time(stop)) / 1000 / calls

    return read


def _host_burst(contender: Contender, calls: int, device: torch.device, waits: bool) -> Callable[[], float]:
    with contender.context():
        contender.run()
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            contender.run()
        if waits:
            synchronize(device)
        seconds = time.perf_counter() - start
    return lambda: seconds / calls
