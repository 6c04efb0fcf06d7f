"""Each function over the whole range of its type, against wider arithmetic or Python's integers."""

import math

import numpy as np
import pytest
from conformance import TARGETS
from onnx import helper
from support.nets import Net
from support.reference import build_in_process

from buildtc.runtime import load

# The exact function, and the most error in units of the last place.
FUNCTIONS = {
    "Exp": (np.exp, 2),
    "Expm1": (np.expm1, 3),
    "Log": (np.log, 1),
    "Log1p": (np.log1p, 2),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "Softplus": (lambda x: np.logaddexp(x, 0), 3),
    "Erf": (lambda x: np.vectorize(math.erf)(x.astype(float)), 4),
    **{name: (getattr(np, name.lower()), 4) for name in ("Sin", "Cos", "Sinh", "Cosh", "Tanh")},
    **{f"A{name}": (getattr(np, f"arc{name}"), 4) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "Tan": (np.tan, 5),
    "Round": (np.rint, 0),
    "Floor": (np.floor, 0),
    "Ceil": (np.ceil, 0),
    "Sign": (np.sign, 0),
    "Relu": (lambda x: np.maximum(x, 0), 0),
}
SPECIAL = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, np.inf, -np.inf, np.nan]
# Each way of computing, with how many seeded numbers of each kind it gets.
WAYS = {"cpu": 3000, "folded": 3000, "sse": 3000, "opencl": 10, "ptx": 100}


def run(project, way, make, arrays):
    net = Net(opset=29)
    types = [helper.np_dtype_to_tensor_dtype(array.dtype) for array in arrays]
    names = [net.input(*array.shape, dtype=dtype) for array, dtype in zip(arrays, types, strict=True)]
    model = net.model(*make(net, *(arrays if way == "folded" else names)))
    if way == "sse":
        build_in_process(project, model, [way])
    loaded = load("//:net") if way == "sse" else TARGETS.get(way, TARGETS["cpu"])(project, model)()
    return list(loaded.run(dict(zip(names, arrays, strict=True))).values())


def ways(*quick):
    return pytest.mark.parametrize(
        ("way", "dtype"),
        [
            pytest.param(way, dtype, marks=[] if f"{way} {dtype}" in quick else [pytest.mark.long])
            for way in WAYS
            for dtype in ("float32", "float64")
        ],
    )


def floats(dtype, count):
    random = np.random.default_rng(0)
    anything = np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype)
    ranges = [random.uniform(-size, size, count) for size in (1, 6, 110, 750)]
    ends = [np.finfo(dtype).max, np.finfo(dtype).smallest_subnormal]
    return np.concatenate([anything, *ranges, np.arange(count) * np.pi / 2, SPECIAL, ends], dtype=dtype)


def assert_within(found, exact, most, name):
    rounded = exact.astype(found.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite], err_msg=name)
    units = np.spacing(np.minimum(abs(rounded), np.finfo(found.dtype).max / 1.5))
    assert (abs(found - exact) / units)[finite].max() <= most, name


@ways("cpu float32", "cpu float64", "folded float32", "opencl float32")
@np.errstate(all="ignore")
def test_functions_of_one_float(warm_project, way, dtype):
    x = floats(dtype, WAYS[way])
    outputs = run(warm_project, way, lambda net, x: [getattr(net, name)(x) for name in FUNCTIONS], [x])
    for found, (name, (exact, most)) in zip(outputs, FUNCTIONS.items(), strict=True):
        assert_within(found, exact(x.astype(np.longdouble)), most, name)


@ways("cpu float32", "cpu float64", "folded float64", "ptx float32")
@np.errstate(all="ignore")
def test_powers_and_remainders(warm_project, way, dtype):
    x, random = floats(dtype, WAYS[way]), np.random.default_rng(1)
    in_range = random.uniform(-1, 1, len(x)) * np.log(np.finfo(dtype).max) / np.log(abs(x))
    x, y = (
        np.concatenate([x, x, abs(x), np.repeat(SPECIAL, len(SPECIAL))], dtype=dtype),
        np.concatenate([random.permutation(x), np.rint(x[::-1]), in_range, SPECIAL * len(SPECIAL)], dtype=dtype),
    )
    outputs = run(warm_project, way, lambda net, x, y: [net.Pow(x, y), net.Mod(x, y, fmod=1), net.Mod(x, y)], [x, y])
    assert_within(outputs[0], x.astype(np.longdouble) ** y.astype(np.longdouble), 1, "Pow")
    np.testing.assert_array_equal(outputs[1:], [np.fmod(x, y), np.mod(x, y)])


@pytest.mark.parametrize(
    ("way", "dtype"),
    [
        ("cpu", "int64"),
        ("cpu", "uint8"),
        ("folded", "int64"),
        ("folded", "uint64"),
        ("opencl", "int32"),
        ("ptx", "int8"),
    ],
)
def test_integers_are_exact(warm_project, way, dtype):
    info = np.iinfo(dtype)
    edges = [n for n in (info.min, -3, -1, 0, 1, 2, 3, 7, 39, 2**53 + 1, info.max) if info.min <= n <= info.max]
    pairs = [(a, b) for a in edges for b in edges]

    def quotient(a, b):
        return b and abs(a) // abs(b) * (-1) ** (a * b < 0)

    cases = [
        ("Div", {}, quotient),
        ("Mod", {}, lambda a, b: b and a % b),
        ("Mod", {"fmod": 1}, lambda a, b: b and a - quotient(a, b) * b),
        ("BitShift", {"direction": "LEFT"}, lambda a, b: a << b if 0 <= b < info.bits else 0),
        ("BitShift", {"direction": "RIGHT"}, lambda a, b: a >> (b if 0 <= b < info.bits else info.bits)),
        ("Less", {}, lambda a, b: a < b),
        ("Max", {}, max),
        *[("Pow", {}, lambda a, b: pow(a, abs(b), 2**64) * (b >= 0 or abs(a) == 1))] * (info.min < 0),
    ]
    arrays = list(np.array(pairs, dtype).T.copy())
    outputs = run(warm_project, way, lambda net, x, y: [getattr(net, op)(x, y, **a) for op, a, _ in cases], arrays)
    for found, (name, _, exact) in zip(outputs, cases, strict=True):
        assert found.tolist() == [(exact(a, b) - info.min) % 2**info.bits + info.min for a, b in pairs], name


def test_a_power_that_is_whole_comes_out_whole(warm_project):
    x, y = (grid.ravel() for grid in np.meshgrid(np.arange(-60, 60), np.arange(5)))
    arrays = [x, y, x.astype(np.float32), y.astype(np.float32), x * x]

    def make(net, x, y, float_x, float_y, square):
        return [
            net.Pow(x, float_y),
            net.Pow(float_x, y),
            net.Pow(float_x, float_y),
            net.Pow(square, net.Div(float_y, 2.0)),
        ]

    np.testing.assert_array_equal(run(warm_project, "cpu", make, arrays), [x**y, x**y, x**y, abs(x) ** y])


def test_reductions_of_infinities_nan_and_large_integers(warm_project):
    x = np.float32([[-np.inf] * 3, [1, np.inf, 2], [1, np.nan, 5], [1000, 0, 1000]])
    large = np.int64([[2**53 + 1, 2**53, 2]])

    def make(net, x, large):
        floats = [net.ReduceLogSumExp(x, [1]), net.ArgMax(x, axis=1), net.ArgMax(x, axis=1, select_last_index=1)]
        return [*floats, net.ReduceSum(large), net.ReduceMean(large), net.ArgMin(net.Neg(large), axis=1)]

    first, *others = (output.ravel().tolist() for output in run(warm_project, "cpu", make, [x, large]))
    np.testing.assert_allclose(first, [-np.inf, np.inf, np.nan, 1000 + np.log(2)])
    assert others == [[0, 1, 1, 0], [2, 1, 1, 2], [2**54 + 3], [(2**54 + 3) // 3], [0]]


def test_norms_are_stable_far_from_zero(warm_project):
    x = (1000 + Net().weight(2, 4, 8) * 6).astype(np.float32)
    one, zero = np.ones(4, np.float32), np.zeros(4, np.float32)

    def make(net, x):
        return [
            net.LayerNormalization(x, np.ones(8, np.float32)),
            net.InstanceNormalization(x, one, zero),
            net.GroupNormalization(x, one, zero, num_groups=4),
        ]

    wide = x.astype(np.float64)
    for found in run(warm_project, "cpu", make, [x]):
        np.testing.assert_allclose(found, (wide - wide.mean(2)[..., None]) / wide.std(2)[..., None], atol=1e-3)
