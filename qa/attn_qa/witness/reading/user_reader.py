"""Ask a user's reader what a call of their own kernel meant."""

from __future__ import annotations

import difflib
import importlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from .. import interruptions
from ..lazy import torch
from . import options
from .arguments import Arguments, by_name
from .errors import Unverifiable, is_out_of_memory, short_message
from .problem import Problem, with_dropout

_GRADIENTS = ("dq", "dk", "dv")


class UserReader:
    def __init__(self, reader: str, folder: str, function: Any, direction: str) -> None:
        """`reader` is module:function, and is looked for in `folder` first."""
        self._name, self._folder, self._function = reader, folder, function
        self._direction = direction
        self._reader: Callable[[dict[Any, Any], Any], Any] | None = None

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Arguments:
        try:
            self._reader = self._reader or self._load()
            said = self._reader(by_name(self._function, args, kwargs, with_defaults=True), result)
        except Exception as error:
            interruptions.pass_on(error)
            if is_out_of_memory(error):
                raise
            raise self._fault(f"raised {type(error).__name__}: {short_message(error)}") from None
        if not isinstance(said, Mapping):
            raise self._fault(f"returned {type(said).__name__}, and not a dict")
        for key in said:
            if key not in options.NAMES:
                near = difflib.get_close_matches(str(key), options.NAMES, 1, cutoff=0.4)
                raise self._fault(
                    f"gave the unknown key {key}" + "".join(f"; did you mean {x}?" for x in near)
                )
        given = {key for key, value in said.items() if isinstance(value, torch.Tensor)}
        is_backward = self._direction == "backward" or bool(given & {"dout", *_GRADIENTS})
        for key in ("q", "k", "v", "out", *(("dout", "lse") if is_backward else ())):
            if key not in given:
                raise self._fault(f"gave no tensor for {key}")
        if is_backward and given.isdisjoint(_GRADIENTS):
            raise self._fault("gave dout, and none of dq, dk and dv")
        return Arguments(options.gather(said), {})

    def read(self, call: Arguments) -> Problem:
        names = ("out", "lse") if call["dout"] is None else _GRADIENTS
        problem = options.read(call, lambda result: {name: call[name] for name in names})
        return with_dropout(replace(problem, empty_lse_is_infinite=False), call["dropout_p"])

    def _load(self) -> Any:
        module, _, function = self._name.partition(":")
        sys.path.insert(0, self._folder)
        try:
            return getattr(importlib.import_module(module), function)
        finally:
            sys.path.remove(self._folder)

    def _fault(self, what: str) -> Unverifiable:
        return Unverifiable(f"the reader {self._name} {what}")
