"""The tails of Student's and the binomial distribution, so that an install needs no SciPy."""

import math
from collections.abc import Callable
from itertools import count


def t_tails(t: float, freedom: int) -> float:
    """P(|T| >= |t|) for Student's distribution."""
    whole = freedom + t * t
    return _incomplete_beta(freedom / 2, 0.5, freedom / whole, t * t / whole)


def t_quantile(freedom: int) -> float:
    """The t within which 95% of Student's distribution lies, on both sides."""
    return boundary(lambda t: t_tails(t, freedom) >= 0.05, 1, 13)


def coin_tails(heads: int, tails: int) -> float:
    """The chance that a fair coin splits at least this unevenly, in either direction."""
    if abs(heads - tails) <= 1:
        return 1.0
    return 2 * _incomplete_beta(max(heads, tails), min(heads, tails) + 1, 0.5, 0.5)


def boundary(holds: Callable[[float], bool], inside: float, outside: float) -> float:
    """Find by bisection where a condition that holds at `inside` stops holding."""
    for _ in range(60):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if holds(middle) else (inside, middle)
    return inside


def _incomplete_beta(a: float, b: float, x: float, rest: float) -> float:
    """The regularised I_x(a, b), by its continued fraction. `rest` is 1 - x, without rounding."""
    if x <= 0:
        return 0.0
    if x > (a + 1) / (a + b + 2) + 1e-12:  # the fraction converges quickly only below this
        return 1 - _incomplete_beta(b, a, rest, x)
    fraction, upper, lower = 1.0, 1.0, 0.0
    for step in count(1):  # Lentz's method
        m, odd = divmod(step, 2)
        term = x * (-(a + m) * (a + b + m) if odd else m * (b - m)) / ((a + step - 1) * (a + step))
        upper, lower = 1 + term / upper, 1 / (1 + term * lower)
        fraction *= upper * lower
        if abs(upper * lower - 1) < 1e-14:
            break
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return math.exp(a * math.log(x) + b * math.log(rest) - log_beta) / (a * fraction)
