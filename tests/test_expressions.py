"""Simplifying a shape expression never changes its value."""

import operator
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from buildtc.artifacts.expressions import as_expr, maximum, minimum, symbol
from buildtc.kernels.codec import decode, encode

COUNTS = {"a": 5, "b": 8, "c": 3}
ON_EXPRESSIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "min": minimum, "max": maximum}
ON_NUMBERS = ON_EXPRESSIONS | {"min": min, "max": max}

TREES = st.recursive(
    st.sampled_from(list(COUNTS)) | st.integers(-17, 17),
    lambda trees: (
        st.tuples(st.sampled_from(list(ON_EXPRESSIONS)), trees, trees)
        | st.tuples(st.sampled_from(["//", "%", "scale"]), trees, st.integers(1, 16))
    ),
    max_leaves=8,
)


def compute(tree, leaf, operations):
    if not isinstance(tree, tuple):
        return leaf(tree)
    op, left, right = tree
    if op in operations:
        return operations[op](compute(left, leaf, operations), compute(right, leaf, operations))
    return {"//": operator.floordiv, "%": operator.mod, "scale": operator.mul}[op](
        compute(left, leaf, operations), right
    )


@pytest.mark.parametrize("examples", [200, pytest.param(10_000, marks=pytest.mark.long)])
def test_value_and_bounds_match_plain_arithmetic(examples):
    @settings(max_examples=examples, derandomize=True, deadline=None)
    @given(TREES)
    def holds(tree):
        expression = compute(tree, lambda x: symbol(x, COUNTS[x]) if x in COUNTS else as_expr(x), ON_EXPRESSIONS)
        assert decode(encode(expression)) == expression
        for numbers in product(*map(range, COUNTS.values())):
            values = dict(zip(COUNTS, numbers, strict=True))
            expected = compute(tree, lambda x, values=values: values.get(x, x), ON_NUMBERS)
            assert expression.substitute({name: as_expr(n) for name, n in values.items()}) == as_expr(expected)
            assert expression.low <= expected <= expression.high

    holds()


def test_an_index_that_is_split_and_flattened_again_is_itself():
    i = symbol("i", 60)
    assert i // 20 * 20 + i // 5 % 4 * 5 + i % 5 == i


def test_lanes_of_one_vector_stay_in_one_block():
    assert ((symbol("v", 6) * 16 + symbol("lane", 16)) // 32).stride("lane") == 0
