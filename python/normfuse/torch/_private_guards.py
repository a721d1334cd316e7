"""The private names by which `fuse` reads and changes Dynamo's guards."""

import contextlib
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from normfuse.torch._private import describe_missing, find
from normfuse.torch._tensors import warn_once

# Guards that run as Python, for the sake of AOTAutograd.
_FOR_OTHER_BACK_ENDS = ("AUTOGRAD_SAVED_TENSORS_HOOKS", "FX_ANNOTATION")

# `fuse` looks for global hooks before a graph, and a hook with keywords is in a second table too.
_IDLE_HOOKS = re.compile(r"\._global_(forward|backward)(_pre)?_hooks$|_hooks_with_kwargs$")

# The kinds of guards on a value that compare no address.
_WITHOUT_ADDRESS = ("HASATTR", "TENSOR_MATCH")

KNOWN_SIZES = ".guards:convert_to_concrete_values"


def need(path: str) -> Any:
    """A name whose path goes on from torch._dynamo."""
    if (found := find(f"torch._dynamo{path}")) is None:
        warn_once(reason := describe_missing([f"torch._dynamo{path}".replace(":", ".")]))
        raise LookupError(reason)
    return found


def name_of(source: Any) -> str:
    return str(source.name() if callable(source.name) else source.name)


@dataclass(eq=False)
class Guard:
    name: str  # an expression in the frame's locals `L` and globals `G`
    kind: str
    options: dict[str, Any]
    layout: Any  # of a tensor, its sizes and strides, of which some may be symbols
    is_idle: bool  # for `fuse`
    own: Any  # Dynamo's


class Guards:
    """Those of a frame in compilation. Dynamo's own filter would have it build them all twice."""

    def __init__(self, output: Any, tensor_guards: Any) -> None:
        self._output, self._tensor_guards = output, tensor_guards
        self.can_expire = True  # with an object whose address one of them checks
        self.locals, self.globals = output.local_scope, output.global_scope

    def _describe(self, own: Any) -> Guard:
        kind = getattr(getattr(own.create_fn, "func", own.create_fn), "__name__", "")
        options = dict(getattr(own.create_fn, "keywords", {}))
        if "source_b" in options:
            options["source_b"] = name_of(options["source_b"])
        name, (owner, _, attribute) = own.name, own.name.rpartition(".")
        if kind == "HASATTR" and not options and attribute.isidentifier():  # as later ones name it
            name, options["attr"] = owner, attribute
        sizes = self._output.input_source_to_sizes_strides.get(own.originating_source)
        layout = (sizes["size"], sizes["stride"]) if kind == "TENSOR_MATCH" and sizes else None
        is_idle = kind in _FOR_OTHER_BACK_ENDS or bool(_IDLE_HOOKS.search(own.name))
        return Guard(name, kind, options, layout, is_idle, own)

    def all(self) -> list[Guard]:
        """A value's own come before those on its contents."""
        return sorted(map(self._describe, self._output.guards), key=lambda g: (g.name, g.kind))

    def ordered(self) -> list[str]:
        """The dicts in which the order of the keys counts."""
        return list(map(name_of, self._output.guard_on_key_order))

    def changed(self) -> list[str]:
        """The objects from outside that the frame has changed."""
        effects = self._output.side_effects
        return [
            name_of(variable.source)
            for variable in effects.id_to_variable.values()
            if type(variable.mutation_type).__name__.endswith("Existing")
            if variable.source and effects.is_modified(variable)
        ]

    def evaluate(self, name: str) -> Any:
        with contextlib.suppress(NameError):  # one of Dynamo's helpers
            return eval(name, {"L": self.locals, "G": self.globals})

    def for_tensors(self, tensors: list[torch.Tensor], layouts: list[Any]) -> Callable[..., bool]:
        """Dynamo's test that as many distinct tensors are of the same kinds as these.

        Only when Dynamo builds its guards is it settled which symbols are constants after all.
        """
        known = need(KNOWN_SIZES)
        sizes, strides = ([known(layout[i]) for layout in layouts] for i in range(2))
        options = {"dynamic_dims_sizes": sizes, "dynamic_dims_strides": strides}
        check: Callable[..., bool] = self._tensor_guards(*tensors, **options).check
        return check

    def remove(self, guard: Guard) -> None:
        self._output.guards.inner.discard(guard.own)

    def add(self, beside: Guard, make: Callable[[], Any]) -> None:
        """Adds make(), a test of the same value, when Dynamo builds its guards."""

        def install(builder: Any, guard: Any) -> None:
            add_test(builder.get_guard_manager(guard), make())

        self._output.guards.add(beside.own.originating_source.make_guard(install))

    def add_first(self, make: Callable[[], Any]) -> None:
        """The same for a test of the frame's locals, which precedes all that look at one."""
        nameless = next(
            each.own.originating_source for each in self.all() if each.kind == "GRAD_MODE"
        )

        def test_locals(builder: Any, guard: Any) -> None:
            add_test(builder.guard_manager.root, make())
            others = (each for each in self.all() if each.name)
            self.can_expire = any(each.kind not in _WITHOUT_ADDRESS for each in others)

        self._output.guards.add(nameless.make_guard(test_locals))


def add_test(manager: Any, test: Callable[[Any], bool]) -> None:
    stack = [None] if "arg2" in manager.add_lambda_guard.__doc__ else []
    manager.add_lambda_guard(test, ["the module and its inputs are as they were"], *stack)


def after_tracing(change: Callable[[Guards], None]) -> None:
    """Has it called once, before the guards of the frame in compilation are built.

    Not where they are to be saved, since Dynamo can save only its own kinds.
    """
    translator = find("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")
    output = translator().output if translator else None
    hooks = getattr(output, "cleanup_hooks", None)
    if hooks is None or getattr(output, "package", None) is not None:
        return
    if not any(getattr(hook, "func", None) is change for hook in hooks):
        hooks.append(functools.partial(change, Guards(output, None)))
