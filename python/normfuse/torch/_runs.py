"""Calls a known module: each run of known calls in it is one function with chains."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from normfuse.torch import _known, _private
from normfuse.torch._codegen import Handed
from normfuse.torch._matcher import Matched
from normfuse.torch._readings import Conditions, Recall, Recorder, never
from normfuse.torch._report import running

# A module keeps this many runs more than it has parts, so arguments may change at every call.
_SPARE_RUNS = 64


@dataclass(eq=False, slots=True)
class _Call:
    """Equal descriptions share one, which is quick to hash."""

    description: tuple[Any, ...]  # a path, a function, and its arguments with `Tensor` for each


@dataclass(slots=True)
class _Reading:
    """What a module did at its latest call. An nn.Identity has none of the three."""

    recall: Recall
    call: _Call | None = None
    children: "dict[str, _Reading] | None" = None  # of a Sequential
    is_unknown: bool = False


_UNREAD = _Reading(never, is_unknown=True)


@dataclass(slots=True)
class _Run:
    """The calls that have been read and not yet made."""

    x: Any
    calls: list[_Call] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)


def _described(value: Any) -> Any:
    return Tensor if isinstance(value, Tensor) else tuple(value) if type(value) is list else value


class Runs:
    """Those that one module has met. It holds neither a module nor a tensor."""

    def __init__(self, module: nn.Module, strict: bool, is_plain: Callable[[Any], bool]) -> None:
        self.strict = strict
        self.is_plain = is_plain  # whether a call of a child is just that of its class's forward
        self.matched: dict[tuple[_Call, ...], Matched] = {}
        self.limit = _SPARE_RUNS + len(list(module.modules()))
        self.shared = functools.lru_cache(4 * self.limit)(_Call)
        self.own = _UNREAD
        self.children: dict[str, _Reading] = {}

    def _match(self, calls: tuple[_Call, ...]) -> Matched:
        if len(self.matched) >= self.limit:
            self.matched.clear()
        key = tuple(call.description for call in calls)
        matched = self.matched[calls] = _known.match_run(key, self.strict)
        return matched

    def _read(
        self, module: Any, kind: Any, path: str, conditions: Conditions
    ) -> tuple[_Reading, tuple[Tensor, ...]]:
        if kind is nn.Sequential:
            return _Reading(conditions.recall(), children={}), ()
        if not conditions.add_methods(_private.HELPERS):
            return _Reading(conditions.recall(), is_unknown=True), ()
        recorder = Recorder(module)
        call = _known.read(kind, recorder)
        conditions.add_attributes(recorder.recorded)
        if not call:
            return _Reading(conditions.recall(), is_unknown=call is None), ()
        if not conditions.add_function(call[0]):
            return _Reading(conditions.recall(), is_unknown=True), ()
        tensors = tuple(value for value in call if isinstance(value, Tensor))
        try:
            shared = self.shared((path, *map(_described, call)))
        except TypeError:  # an argument, such as an array of sizes, can't be hashed
            return _Reading(conditions.recall(), is_unknown=True), ()
        return _Reading(conditions.recall(tensors), shared), tensors

    def _read_child(self, child: Any, path: str) -> tuple[_Reading, tuple[Tensor, ...]]:
        if not self.is_plain(child):
            return _UNREAD, ()
        conditions = Conditions(child)
        kind = _known.known_class(type(child), type(child).forward)
        if kind is None or not conditions.add_methods(_private.CALLERS):
            return _Reading(conditions.recall(), is_unknown=True), ()
        conditions.add_plainness()
        return self._read(child, kind, path, conditions)

    def _walk(
        self,
        run: _Run,
        sequence: Any,
        readings: dict[str, _Reading],
        prefix: str,
        end: Callable[[_Run, Any], None],
    ) -> None:
        """Reads each child when its turn has come, and calls end(run, child) at an unknown one."""
        names = iter(_private.children(sequence))
        for child in sequence:
            name = next(names, "")
            reading = readings.get(name, _UNREAD)
            if (tensors := reading.recall(child)) is None:
                if run.calls and is_parametrized(child):  # to read its weight runs code
                    end(run, None)
                reading, tensors = self._read_child(child, prefix + name)
                readings[name] = reading
            if reading.call is not None:
                run.calls.append(reading.call)
                run.tensors += tensors
            elif reading.is_unknown:
                end(run, child)
            elif reading.children is not None:
                self._walk(run, child, reading.children, f"{prefix}{name}.", end)

    def _make(self, run: _Run, then: Callable[[Any], Any] | None) -> None:
        """Makes the run's calls, and then one that is not known."""
        if calls := tuple(run.calls):
            matched = self.matched.get(calls) or self._match(calls)
            run.x = Handed((run.x,))
            run.x = matched.function(run.x, *run.tensors)
            running.log.extend(matched.left)
            run.calls, run.tensors = [], []
        if then is not None:
            run.x = then(run.x)

    def call_sequence(self, module: nn.Module, x: Any) -> Any:
        run = _Run(x, [], [])
        self._walk(run, module, self.children, "", self._make)
        self._make(run, None)
        return run.x

    def call_alone(self, kind: type[nn.Module], module: nn.Module, x: Any) -> Any:
        reading = self.own
        if (tensors := reading.recall(module)) is None:
            reading, tensors = self._read(module, kind, "", Conditions(module))
            self.own = reading
        if reading.call is None:
            return type(module).forward(module, x) if reading.is_unknown else x
        calls = (reading.call,)
        matched = self.matched.get(calls) or self._match(calls)
        result = matched.function(x, *tensors)
        running.log.extend(matched.left)
        return result

    def check(self, module: nn.Module, kind: type[nn.Module]) -> None:
        """Raises what strict mode can tell before any call."""

        def end(run: _Run, then: object) -> None:
            self._match(tuple(run.calls))
            run.calls = []

        run = _Run(None)
        if kind is nn.Sequential:
            self._walk(run, module, {}, "", end)
        elif call := self._read(module, kind, "", Conditions(module))[0].call:
            run.calls.append(call)
        end(run, None)
