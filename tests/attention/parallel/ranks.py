"""Processes that join one process group, and then run whatever function the tests send them."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Pipe, wait
from pathlib import Path

TESTS = Path(__file__).parents[2]
_GRACE = 5  # seconds that the others have to answer once a rank has failed
_STARTS = 3  # then the fault is in every case, and each start takes seconds
# NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
_SHARED_GPU = {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}


class RankFailure(AssertionError):
    pass


class Ranks:
    """`gpus` is 0 for gloo. After a rank dies or hangs all are killed, and the next `run` starts new ones."""

    def __init__(self, size, gpus=0, timeout=120):
        self.size, self._gpus, self._timeout = size, gpus, timeout
        self.processes, self._pipes = [], []
        self._starts = 0

    def start(self):
        if self.processes:
            return
        if self._starts == _STARTS:
            raise RankFailure(f"{self.size} ranks have been lost {_STARTS} times; see the earlier failures")
        self._starts += 1
        self._folder = tempfile.TemporaryDirectory(prefix="ranks-")
        for rank in range(self.size):
            ours, theirs = Pipe()
            command = [
                sys.executable,
                "-m",
                "attention.parallel.worker",
                str(theirs.fileno()),
                self._folder.name,
            ]
            with theirs, self._log(rank).open("wb") as log:
                process = subprocess.Popen(
                    command,
                    cwd=TESTS,
                    env=self._variables(rank),
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            self.processes.append(process)
            self._pipes.append(ours)

    def run(self, function, *arguments, timeout=None):
        """Each rank's `function(*arguments)`. It must lie at the top level of a file under tests/."""
        self.start()
        module = ".".join(Path(function.__code__.co_filename).relative_to(TESTS).with_suffix("").parts)
        request = pickle.dumps(
            (os.environ.get("PYTEST_CURRENT_TEST", ""), module, function.__name__, arguments)
        )
        try:
            for pipe in self._pipes:
                with contextlib.suppress(OSError):  # a dead rank is reported below
                    pipe.send_bytes(request)
            results, errors, silent = self._answers(timeout or self._timeout)
        except BaseException:
            self.stop()
            raise
        if errors:
            report = "\n".join(f"rank {rank} of {self.size} {errors[rank]}" for rank in sorted(errors))
            if silent or "CUDA" in report or "NCCL" in report:  # such errors outlast the call
                report += self._last_words()
                self.stop()
            raise RankFailure(report)
        return [results[rank] for rank in range(self.size)]

    def stop(self):
        """Kills, since leaving a process group waits for the other ranks."""
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            process.wait()
            pipe.close()
        if self.processes:
            self._folder.cleanup()
        self.processes, self._pipes = [], []

    def _answers(self, timeout):
        started = time.monotonic()
        deadline = started + timeout
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        results, errors, silent = {}, {}, False
        while waiting and (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    succeeded, value = pickle.loads(pipe.recv_bytes())
                except (EOFError, OSError):
                    succeeded, value, silent = False, f"died with status {self.processes[rank].wait()}", True
                (results if succeeded else errors)[rank] = value
                if not succeeded:
                    deadline = min(deadline, time.monotonic() + _GRACE)
        for rank in waiting.values():
            errors[rank] = f"did not answer in {time.monotonic() - started:.0f} s"
            self.processes[rank].send_signal(signal.SIGUSR1)  # it prints where it is
        if waiting:
            time.sleep(0.5)
        return results, errors, silent or bool(waiting)

    def _last_words(self):
        logs = (self._log(rank).read_text(errors="replace")[-4000:] for rank in range(self.size))
        return "".join(f"\n--- output of rank {rank}\n{text}" for rank, text in enumerate(logs) if text)

    def _log(self, rank):
        return Path(self._folder.name, f"{rank}.log")

    def _variables(self, rank):
        variables = {
            **os.environ,
            "RANK": str(rank),
            "WORLD_SIZE": str(self.size),
            "LOCAL_RANK": str(rank % max(self._gpus, 1)),
            "RANKS_BACKEND": "nccl" if self._gpus else "gloo",
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN"),
        }
        if 0 < self._gpus < self.size:
            variables |= {**_SHARED_GPU, "NCCL_HOSTID": f"rank-{rank}"}
        return variables
