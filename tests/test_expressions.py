"""Simplifying a shape expression never changes its value, and what is decided early is true."""

import operator
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from buildtc.artifacts.expressions import Undecided, as_expr, dimension, maximum, minimum, same, symbol, unravel
from buildtc.kernels.codec import decode, encode

N, M = dimension(0, 5), dimension(1, 3)
SYMBOLS = {"d0": N, "d1": M, "i": symbol("i", N), "j": symbol("j", (M + 1) // 2 + N), "k": symbol("k", 4)}
POINTS = [
    {"d0": n, "d1": m, "i": i, "j": j, "k": k}
    for n, m in product(range(1, 6), range(1, 4))
    for i, j, k in product(range(n), range((m + 1) // 2 + n), range(4))
]
ON_EXPRESSIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
ON_EXPRESSIONS |= {"min": minimum, "max": maximum}
ON_NUMBERS = ON_EXPRESSIONS | {"min": min, "max": max}

DIVISORS = st.integers(1, 16) | st.sampled_from(["d0", ("*", "d0", "d1"), ("*", "d0", 4), ("+", ("//", "d0", 2), 1)])
TREES = st.recursive(
    st.sampled_from(list(SYMBOLS)) | st.integers(-17, 17),
    lambda trees: (
        st.tuples(st.sampled_from(["+", "-", "*", "min", "max"]), trees, trees)
        | st.tuples(st.sampled_from(["//", "%", "*"]), trees, DIVISORS)
    ),
    max_leaves=7,
)


def compute(tree, leaf, operations):
    if not isinstance(tree, tuple):
        return leaf(tree)
    return operations[tree[0]](compute(tree[1], leaf, operations), compute(tree[2], leaf, operations))


@pytest.mark.parametrize("examples", [150, pytest.param(5000, marks=pytest.mark.long)])
def test_values_bounds_and_conditions_match_plain_arithmetic(examples):
    @settings(max_examples=examples, derandomize=True, deadline=None)
    @given(TREES)
    def holds(tree):
        expression = compute(tree, lambda leaf: as_expr(SYMBOLS.get(leaf, leaf)), ON_EXPRESSIONS)
        decoded, fixed = decode(encode(expression)), expression.substitute({"k": as_expr(3)})
        positive, zero, stride = (expression >= 0).decide(), same(expression, 0).decide(), expression.stride("k")
        for point in POINTS:
            expected = compute(tree, lambda leaf, point=point: point.get(leaf, leaf), ON_NUMBERS)
            assert expression.evaluate(point) == decoded.evaluate(point) == expected
            assert expression.low <= expected <= expression.high
            assert positive in (None, expected >= 0) and zero in (None, expected == 0)
            if stride is not None:
                assert fixed.evaluate(point) - expected == as_expr(stride).evaluate(point) * (3 - point["k"])
            elif point["k"] == 3:
                assert fixed.evaluate(point) == expected

    holds()


@pytest.mark.parametrize("extents", [(3, 4, 5), (M, N, 4), (2, N // 2 + 1, M)])
def test_an_index_that_is_split_and_flattened_again_is_itself(extents):
    a, b, c = extents
    i = symbol("i", a * b * c)
    x, y, z = unravel(i, extents)
    assert (x * b + y) * c + z == i


def test_an_index_that_is_flattened_and_split_again_is_itself():
    index = [symbol("i", M), symbol("j", N), symbol("k", 4)]
    assert unravel((index[0] * N + index[1]) * 4 + index[2], (M, N, 4)) == index


def test_lanes_of_one_vector_stay_in_one_block():
    assert ((symbol("v", 6) * 16 + symbol("lane", 16)) // 32).stride("lane") == 0


def test_what_the_bounds_leave_open_is_never_guessed():
    assert N >= 1 and not N > 5
    for guess in (lambda: bool(N > 2), lambda: int(N), lambda: bool(N - 1), lambda: min(N, M)):
        with pytest.raises(Undecided):
            guess()
