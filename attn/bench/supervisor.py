"""Measure in a child process. If a kernel brings it down, note which, and go on in another."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import NamedTuple, TypeAlias

from attn.bench.records import Case, Machine

STEP_TIMEOUT = 600


class CannotRun(Exception):
    """Nothing can be measured, for a reason that needs no further wording."""


class Step(NamedTuple):
    task: str
    contender: str | None = None


@dataclass
class Progress:
    machine: Machine | None = None
    cases: dict[str, Case] = field(default_factory=dict)
    crashes: dict[Step, str] = field(default_factory=dict)


Message: TypeAlias = Machine | Step | Case | CannotRun | str  # a string is the error that ends the child
Send: TypeAlias = Callable[[Message], None]
Work: TypeAlias = Callable[[Progress, Send], None]


def supervise(
    work: Work, progress: Progress, announce: Callable[[Step], None], timeout: float = STEP_TIMEOUT
) -> None:
    """Run `work` until it returns. It must pass over the cases and crashes that `progress` holds."""
    while True:
        step, crash = _attempt(work, progress, announce, timeout)
        if crash is None:
            return
        if step is None or step in progress.crashes:
            raise CannotRun(crash)
        progress.crashes[step] = crash


def _attempt(
    work: Work, progress: Progress, announce: Callable[[Step], None], timeout: float
) -> tuple[Step | None, str | None]:
    context = multiprocessing.get_context("fork")  # safe, as this process never starts CUDA
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(work, progress, sender))
    child.start()
    sender.close()
    step: Step | None = None
    crash: str | None = None
    try:
        while receiver.poll(timeout):
            match receiver.recv():
                case Machine() as machine:
                    progress.machine = machine
                case Case() as case:
                    progress.cases[case.name] = case
                case Step() as begun:
                    step = begun
                    announce(step)
                case CannotRun() as error:
                    raise error
                case text:
                    crash = text
        crash = f"no answer in {timeout} s"
    except EOFError:
        child.join()
        if (code := child.exitcode) and crash is None:
            crash = f"the process died: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}"
    finally:
        child.kill()
        child.join()
        receiver.close()
    return step, crash


def end_with_parent() -> None:
    """A process whose parent is killed would wait for ever, holding its GPU memory."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _child(work: Work, progress: Progress, sender: Connection) -> None:
    end_with_parent()
    try:
        work(progress, sender.send)
    except CannotRun as error:
        sender.send(error)
    except Exception as error:
        sender.send(f"{type(error).__name__}: {error}")
    except KeyboardInterrupt:
        os._exit(130)
