"""Where Dynamo treats a number that varies otherwise than Python treats a number.

`fuse` lets a layer's index and a module's numbers vary, so it meets these far more often than
torch.compile does.
"""

import copy
from typing import Any

import torch

from normfuse.torch._corrections.registry import constant, replaces, replaces_comparisons
from normfuse.torch._private_guards import need


def _is_symbol(variable: Any) -> bool:
    return isinstance(variable, need(".variables:SymNodeVariable"))


def _truth(symbol: Any) -> Any:
    """As a constant, with a guard."""
    number = symbol.sym_num
    return constant(bool(number if isinstance(number, bool | torch.SymBool) else number != 0))


@replaces(".variables:UserMethodVariable.call_function")
def _branch_on_object(usual: Any, method: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Older Dynamos take the wrong branch of `if cache:` where its length varies."""
    result = usual(method, tx, args, kwargs)
    is_branch = "JUMP" in tx.current_instruction.opname
    return _truth(result) if is_branch and _is_symbol(result) else result


@replaces_comparisons("is", "is not")
def _compare_flags(usual: Any, tx: Any, pair: Any, kwargs: Any) -> Any:
    """To Dynamo `length > 1` is neither True nor False."""
    is_flag = [_is_symbol(x) and x.python_type() is bool for x in pair]
    if any(is_flag) and all(x.python_type() is bool for x in pair):
        pair = [_truth(x) if _is_symbol(x) else x for x in pair]
    return usual(tx, pair, kwargs)


@replaces(".symbolic_convert:InstructionTranslatorBase._format_value")
def _format_number(usual: Any, tx: Any, *arguments: Any) -> None:
    """Older Dynamos give the text the number's source, and then read the number in its place."""
    if _is_symbol(tx.stack[-1]):
        tx.stack[-1] = copy.copy(tx.stack[-1].realize())
        tx.stack[-1].source = None
    usual(tx, *arguments)


@replaces(".guards:torch.utils._sympy.printers.PythonPrinter._print_Not")
def _spell_negation(usual: Any, printer: Any, expression: Any) -> str:
    """PyTorch 2.8 spells it `~` in a guard, such as that of `index not in (1, 2)`."""
    return f"(not ({printer.doprint(expression.args[0])}))"


@replaces(".source:is_from_unspecialized_param_buffer_source", if_present=True)
def _let_buffers_vary(usual: Any, source: Any) -> bool:
    """A cache that grows would need a graph for each size. A Parameter's sizes stay fixed."""
    return False
