"""A mask_mod or score_mod: a function of single numbers, as FlexAttention takes them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..lazy import torch

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class ScalarFunction:
    """Its methods take and give vectors, with an element for each pair of a query and a key."""

    function: Callable[..., Any]
    device: Any  # of the tensors that it captures

    def __call__(self, *arguments: Tensor) -> Tensor:
        return _in_a_new_thread(lambda: self._apply(*arguments).detach(), arguments[0].device)

    def derivative(self, scores: Tensor, *indexes: Tensor) -> Tensor:
        def differentiate() -> Tensor:
            leaf = scores.clone().requires_grad_()
            # Autograd's own thread may be the one that waits for this check.
            with torch.autograd.set_multithreading_enabled(False):
                total = self._apply(leaf, *indexes).sum()
                if not total.requires_grad:
                    return torch.zeros_like(scores)
                return torch.autograd.grad(total, leaf, materialize_grads=True)[0]

        return _in_a_new_thread(differentiate, scores.device)

    def _apply(self, *arguments: Tensor) -> Tensor:
        from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

        if not len(arguments[0]):
            return arguments[0]
        with TransformGetItemToIndex():  # It lets `table[head]` take a batch of heads.
            result: Tensor = torch.vmap(self.function)(*(x.to(self.device) for x in arguments))
        return result.to(arguments[0].device)


def _in_a_new_thread(work: Callable[[], Tensor], device: torch.device) -> Tensor:
    """It has none of the modes and switches of the dispatcher that the watched call is under."""
    from concurrent.futures import (
        Future,  # Not an executor, which refuses work once the main thread has ended.
    )

    done: Future[Tensor] = Future()
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def run() -> None:
        try:
            if stream is not None:
                torch.cuda.set_stream(stream)
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=run).start()
    return done.result()
