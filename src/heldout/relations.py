"""Relations between metrics, such as `low <= accuracy <= high`, in exact arithmetic.

A relation compares numbers and metrics, joined by + - * / and abs(). A metric whose name is no
identifier is written in backticks. Nothing is executed: the text is only parsed.
"""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from itertools import pairwise
from typing import Any

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_HOW = 'write it like "low <= accuracy" or "abs(a - b) < 0.1"'


def exact(number: float) -> Fraction:
    """The number as it was written, so that 0.1 + 0.2 is 0.3."""
    return Fraction(repr(number))


def holds(relation: str, metrics: Mapping[str, float]) -> bool:
    """Raises ValueError for a relation that is malformed, whatever the metrics' values."""
    try:
        tree = ast.parse(re.sub(r"`([^`]*)`", lambda m: repr(m[1]), relation.strip()), mode="eval")
    except (SyntaxError, ValueError, RecursionError):
        raise ValueError(f"{relation!r} is no comparison; {_HOW}") from None
    body = tree.body
    if not (isinstance(body, ast.Compare) and all(type(op) in _COMPARISONS for op in body.ops)):
        raise ValueError(f"{relation!r} is no comparison; {_HOW}")
    values = [_value(side, metrics) for side in (body.left, *body.comparators)]
    steps = zip(body.ops, pairwise(values), strict=True)
    return None not in values and all(_COMPARISONS[type(op)](*pair) for op, pair in steps)


def _value(node: ast.expr, metrics: Mapping[str, float]) -> Fraction | None:
    """None after a division by zero."""
    match node:
        case ast.Name(id=name) | ast.Constant(value=str(name)):
            if name not in metrics:
                raise ValueError(
                    f"{name!r} is not a declared metric; put a name with - or spaces in `backticks`"
                )
            return exact(metrics[name])
        case ast.Constant(value=int(number) | float(number)) if abs(number) <= 1e15:
            return exact(number + 0)
        case ast.UnaryOp(op=ast.USub(), operand=inner):
            return None if (value := _value(inner, metrics)) is None else -value
        case ast.Call(func=ast.Name(id="abs"), args=[inner], keywords=[]):
            return None if (value := _value(inner, metrics)) is None else abs(value)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
            first, second = _value(left, metrics), _value(right, metrics)
            if first is None or second is None or (isinstance(op, ast.Div) and not second):
                return None
            return Fraction(_ARITHMETIC[type(op)](first, second))
    raise ValueError(f"{ast.unparse(node)!r} is more than a relation may hold; {_HOW}")
