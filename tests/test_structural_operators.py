"""The operators that resample, index, sort or unroll: on every back end, with fixed and run-time sizes."""

import numpy as np
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator
from support.cuda.builds import PtxBuild, ptx_target
from support.opencl import BUFFERS, OCLGRIND, device_number
from support.reference import assert_close, build_in_process, fenced, onnxruntime_outputs, refusal, seeds
from support.structural_cases import FAMILIES, Case, resize

from buildtc.runtime import UsageError, load

onnxruntime.set_default_logger_severity(3)  # Whatever else is printed comes from Oclgrind.


def outputs_of(project, case, model, backend="cpu", at_run_time=False):
    dims = case.dims(at_run_time)
    if backend == "ptx":
        return PtxBuild(project, model, [ptx_target("gpu", "sm_80")], dims).on_host("gpu").run(case.feeds)
    if backend == "opencl":
        build_in_process(project, model, [BUFFERS], dims)
        return load("//:net", device=device_number(OCLGRIND)).run(case.feeds)
    build_in_process(project, model, attributes=dims)
    return load("//:net", threads=2).run({name: fenced(array, at_end=True) for name, array in case.feeds.items()})


def assert_same(outputs, expected):
    for (name, found), wanted in zip(outputs.items(), expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), name
        if wanted.dtype.kind == "f":
            assert_close({name: found.astype(np.float32)}, {name: wanted})
        else:
            np.testing.assert_array_equal(found, wanted, name)


def compare(project, family, seed, backend, at_run_time):
    case = Case(seed)
    model = case.finish(family(case))
    if family is resize:  # ONNX Runtime's rounding errors decide which pixel is nearest.
        expected = ReferenceEvaluator(model).run(None, case.feeds)
    else:
        expected = onnxruntime_outputs(model, case.feeds).values()
    assert_same(outputs_of(project, case, model, backend, at_run_time), expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", seeds(2, 24))
def test_on_the_cpu(warm_project, family, seed):
    compare(warm_project, family, seed, "cpu", at_run_time=seed % 2)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("backend", ["opencl", "ptx"])
@pytest.mark.parametrize("seed", seeds(1, 4))
def test_on_a_gpu(warm_project, family, backend, seed, monkeypatch, capfd):
    monkeypatch.setenv("OCLGRIND_DATA_RACES", "1")
    compare(warm_project, family, seed, backend, at_run_time=(seed + (backend == "ptx")) % 2)
    assert not capfd.readouterr().err


def _resize(x, *inputs, **attributes):
    return lambda c: c.Resize(c.data(*x), *inputs, **attributes)


def _crop(mode, size):
    attributes = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0, "mode": mode}
    return _resize([5, 9], np.float32([0.25, 1.25, 0.75, -0.5]), "", [4, size], **attributes)


# What ONNX Runtime lacks, and empty tensors. Each has its opset.
_AGAINST_THE_REFERENCE = {
    "crop_nearest": (19, _crop("nearest", 7)),
    "crop_cubic": (19, _crop("cubic", 7)),
    "crop_to_one": (19, _crop("linear", 1)),
    "keep_aspect": (19, _resize([4, 10], "", "", [3, 6], mode="linear", keep_aspect_ratio_policy="not_larger")),
    "resize_to_nothing": (19, _resize([4, 3], "", np.float32([1, 0.25]), mode="linear")),
    "resize_halves": (19, lambda c: c.Resize(c.data(3, 4, dtype="float16"), "", "", [7, 3], mode="cubic")),
    "resize_doubles": (19, lambda c: c.Resize(c.data(9, dtype="float64"), "", "", [2], mode="linear", antialias=1)),
    "scatter_mean": (29, lambda c: c.ScatterND(c.data(3, 2), c.integers(-3, 3, 9, 1), c.data(9, 2), reduction="mean")),
    "scatter_mean_of_integers": (
        29,
        lambda c: c.ScatterElements(
            c.integers(-128, 128, 4, dtype="int8"),
            c.integers(0, 3, 9),
            c.integers(-128, 128, 9, dtype="int8"),
            reduction="mean",
        ),
    ),
    "scatter_bools": (
        18,
        lambda c: c.ScatterND(
            c.integers(0, 2, 3, dtype="bool"),
            c.integers(0, 3, 9, 1),
            c.integers(0, 2, 9, dtype="bool"),
            reduction="add",
        ),
    ),
    "scatter_nothing": (18, lambda c: c.ScatterND(c.data(3, 2), c.integers(0, 3, 0, 1), c.data(0, 2))),
    "cache_linear": (24, lambda c: c.TensorScatter(c.data(3, 6, 2), c.data(3, 2, 2), c.integers(0, 5, 3))),
    "cache_circular": (
        24,
        lambda c: c.TensorScatter(c.data(3, 6, 2), c.data(3, 4, 2), c.integers(0, 40, 3), mode="circular"),
    ),
    "top_of_bytes": (19, lambda c: c.TopK(c.integers(0, 256, 300, dtype="uint8"), [300], outputs=2, largest=0)),
    "running_product": (26, lambda c: c.CumProd(c.data(2, 5), np.int32(1), exclusive=1, reverse=1)),
    "running_nothing": (19, lambda c: c.CumSum(c.data(2, 0), np.int32(1))),
    "einsum_of_nothing": (19, lambda c: c.Einsum(c.data(2, 0), c.data(0, 3), equation="ij,jk")),
    "einsum_of_scalars": (19, lambda c: c.Einsum(c.data(), c.data(3), equation=",i->")),
    "einsum_broadcasts": (19, lambda c: c.Einsum(c.data(2, 1, 3), c.data(4, 3), equation="...i,...i->...")),
    "tile_to_nothing": (19, lambda c: c.Tile(c.data(2, 3), [0, 2])),
    "gemm_of_a_batch": (29, lambda c: c.Gemm(c.data(2, 4, 3), c.weight(4, 5), c.weight(5), transA=1, alpha=2.0)),
    "gemm_of_a_vector": (29, lambda c: c.Gemm(c.data(4), c.weight(4, 5), c.weight(5))),
    "pad_past_a_crop": (19, lambda c: c.Pad(c.data(3, 2), [-4, 1, 3, 0], 1.5)),
    "pad_nothing": (19, lambda c: c.Pad(c.data(0, 2), [1, 0, 1, 1], 1.5)),
    "inverse_real": (20, lambda c: [c.DFT(c.data(2, 5, 2), np.int64(n), inverse=1, onesided=1) for n in (6, 8, 9, 12)]),
    "singular": (19, lambda c: c.Det(c.given(np.float32([[[0, 1, 2], [0, 3, 4], [0, 5, 6]], np.eye(3)[::-1]])))),
    "batch_first": (
        19,
        lambda c: c.LSTM(c.data(2, 3, 4), c.weight(1, 20, 4), c.weight(1, 20, 5), hidden_size=5, layout=1, outputs=2),
    ),
}

_AGAINST_THE_RUNTIME = {
    "upsample_7": (7, lambda c: c.Upsample(c.data(1, 2, 3, 4), scales=[1.0, 1.0, 2.0, 1.5], mode="linear")),
    "upsample_9": (9, lambda c: c.Upsample(c.data(1, 2, 3, 4), np.float32([1, 1, 2.5, 3]))),
    "resize_10": (10, _resize([1, 2, 7, 4], np.float32([1, 1, 0.6, 1.7]))),
    "resize_11": (
        11,
        _resize(
            [1, 2, 10, 4],
            np.float32([]),
            np.float32([1, 1, 0.7, 3]),
            coordinate_transformation_mode="tf_half_pixel_for_nn",
        ),
    ),
    "resize_to_a_size": (
        19,
        lambda c: c.Resize(
            c.data(1, 2, c.size(), c.size()), "", "", c.Shape(c.data(1, 2, c.size(), c.size())), mode="linear"
        ),
    ),
    "output_shape": (
        19,
        lambda c: [
            c.ConvTranspose(c.data(1, 2, 4), c.weight(2, 3, 4), strides=[3], output_shape=[n]) for n in (10, 13, 14)
        ],
    ),
    "top_none": (19, lambda c: c.TopK(c.data(2, 3), [0], outputs=2)),
    "taps_in_the_padding": (
        19,
        lambda c: [
            c.conv(c.data(1, 4, c.size(), 5), 4, 20, (3, 5), dilations=[d, d], pads=[d, 2 * d] * 2) for d in (3, 5, 14)
        ],
    ),
    "pad_by_scalar_sizes": (
        19,
        lambda c: c.Pad(
            x := c.data(c.size(2)), c.Concat([0], c.Unsqueeze(c.Div(c.Squeeze(c.Shape(x)), np.int64(2)), [0]), axis=0)
        ),
    ),
    "rows_that_may_be_empty": (
        19,
        lambda c: c.MatMul(
            c.Transpose(c.conv(c.data(c.size(), 2, c.size(9, 20)), 2, 8, (5,), strides=[2]), perm=[0, 2, 1]),
            c.weight(8, 20),
        ),
    ),
    "top_k_1": (9, lambda c: c.TopK(c.data(4, 3), k=2, axis=0, outputs=2)),
    "top_of_a_size": (19, lambda c: c.TopK(x := c.data(c.size(5)), c.Shape(x), outputs=2)),
    "one_hot_of_floats": (11, lambda c: c.OneHot(c.integers(-5, 5, 9, dtype="float32"), 3.0, c.data(2))),
    "norm_per_activation": (
        7,
        lambda c: c.BatchNormalization(c.data(2, 3, 4), *(abs(c.weight(3, 4)) for _ in range(4)), spatial=0),
    ),
    "activations": (
        19,
        lambda c: c.LSTM(
            c.data(70, 2, 4),
            c.weight(2, 20, 4),
            c.weight(2, 20, 5),
            hidden_size=5,
            direction="bidirectional",
            activations=["HardSigmoid", "Softsign", "Affine", "Sigmoid", "ScaledTanh", "Elu"],
            activation_alpha=[0.3, 0.9, 0.8, 0.7],
            activation_beta=[0.4, 0.1, 1.2],
        ),
    ),
}


@pytest.mark.parametrize("name", [*_AGAINST_THE_REFERENCE, *_AGAINST_THE_RUNTIME])
def test_corner(warm_project, name):
    opset, make = (_AGAINST_THE_REFERENCE | _AGAINST_THE_RUNTIME)[name]
    case = Case(opset=opset)
    model = case.finish(make(case))
    if name in _AGAINST_THE_RUNTIME:
        expected = onnxruntime_outputs(model, case.feeds).values()
    else:
        expected = map(np.asarray, ReferenceEvaluator(model).run(None, case.feeds))
    assert_same(outputs_of(warm_project, case, model, at_run_time=True), expected)


@pytest.mark.parametrize(
    "backend", ["cpu", *(pytest.param(name, marks=pytest.mark.long) for name in ("opencl", "ptx"))]
)
@pytest.mark.parametrize("seed", seeds(1, 4))
def test_top_k_of_long_rows_keeps_ties_in_order(warm_project, backend, seed):
    case, size = Case(seed), [1500, 7, 1024, 100][seed]
    x = np.int8(case.random.integers(-128, [[-127], [-120], [128]], (3, size)))
    model = case.finish(case.TopK(case.given(x, [3, "n"]), [7], outputs=2))
    case.dims = lambda _: 'dims = {"n": up_to(1500)}'
    order = np.argsort(~x, kind="stable")[:, :7]
    assert_same(outputs_of(warm_project, case, model, backend), [np.take_along_axis(x, order, 1), order])


def test_top_k_orders_nan_infinities_and_zeros(warm_project):
    case = Case()
    x = case.given(np.float32([0.0, np.inf, -0.0, -np.nan, -1, -np.inf, 0.0, np.nan]))
    model = case.finish([case.TopK(x, [8], largest=largest, outputs=2)[1] for largest in (1, 0)])
    orders = [order.tolist() for order in outputs_of(warm_project, case, model).values()]
    assert orders == [[3, 7, 1, 0, 2, 6, 4, 5], [5, 4, 0, 2, 6, 1, 3, 7]]


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_wild_coordinates_stay_inside_the_image(warm_project, padding):
    case = Case(opset=20)
    x, grid = case.given(np.ones((1, 1, 3), "f")), case.given(np.float32([[[1e30], [-np.inf], [np.nan]]]))
    (y,) = outputs_of(warm_project, case, case.finish(case.GridSample(x, grid, padding_mode=padding))).values()
    np.testing.assert_array_equal(y.reshape(-1), [padding != "zeros"] * 2 + [np.nan])


@pytest.mark.parametrize(
    ("make", "least", "end"),
    [
        (lambda c, i: c.GatherElements(c.data(4), i), -4, 4),
        (lambda c, i: c.GatherND(c.data(4, 2), i), -4, 4),
        (lambda c, i: c.ScatterElements(c.data(4), i, c.data(1)), -4, 4),
        (lambda c, i: c.ScatterND(c.data(4, 2), i, c.data(2), reduction="add"), -4, 4),
        (lambda c, i: c.TensorScatter(c.data(1, 5, 1), c.data(1, 2, 1), i), 0, 4),
        (lambda c, i: c.ReverseSequence(c.data(4, 1), i), 0, 5),
        (lambda c, i: c.MaxUnpool(c.data(1, 1, 1), c.Reshape(i, [1, 1, 1]), kernel_shape=[4]), 0, 4),
        (lambda c, i: c.RoiAlign(c.data(2, 1, 3, 3), c.data(1, 4), i, sampling_ratio=1), 0, 2),
        (lambda c, i: c.RNN(c.data(3, 1, 2), c.weight(1, 2, 2), c.weight(1, 2, 2), "", i), 0, 4),
    ],
)
def test_an_index_out_of_range_is_an_error(warm_project, make, least, end):
    case = Case(opset=24)
    build_in_process(warm_project, case.finish(make(case, case.integers(0, 1, 1))))
    loaded = load("//:net")
    for index in (least - 1, end, 2**63 - 1, -(2**63)):
        with pytest.raises(UsageError, match="an index is out of range"):
            loaded.run(case.feeds | {"x": np.array([index])})
    for index in (least, end - 1):
        loaded.run(case.feeds | {"x": np.array([index])})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (_resize([2, 2], "", np.float32([1, np.inf])), "out of range"),
        (_resize([2, 2], "", np.float32([1e9, 1e9])), "over the limit"),
        (_resize([2, 2], "", np.float32([1, 2]), [2, 4]), "only one of scales and sizes"),
        (lambda c: c.Resize(c.data(2), "", c.data(1)), "must be a small constant"),
        (lambda c: c.Resize(c.data(2, dtype="uint8"), "", "", [3], mode="linear"), "needs floats"),
        (lambda c: c.Einsum(c.data(2, 3), equation="ij->ik"), "must name a dimension"),
        (lambda c: c.Einsum(c.data(2, 3), equation="i.j"), "not a term"),
        (lambda c: c.Einsum(c.data(2, 3), c.data(2, 3), equation="ij,jk"), "do not broadcast"),
        (lambda c: c.TopK(c.data(3), [4], outputs=2), "k must be from 0 to 3"),
        (lambda c: c.GatherElements(c.data(0), c.integers(0, 1, 2)), "a dimension of size 0"),
        (lambda c: c.RoiAlign(c.data(1, 1, 3, 3), c.data(1, 4), [0]), "sampling_ratio 0"),
        (lambda c: c.DFT(c.data(1, 5000, 1)), "from 1 to 4096"),
        (lambda c: c.AveragePool(c.data(1, 1, 4, dtype="int8"), kernel_shape=[2]), "must be float"),
        (
            lambda c: c.ConvTranspose(c.data(1, 1, 2), c.weight(1, 1, 1), strides=[3], auto_pad="SAME_UPPER"),
            "negative pad",
        ),
        (lambda c: c.Det(c.data(65, 65)), "64 rows"),
        (lambda c: c.RNN(c.data(c.size(), 1, 2), c.weight(1, 2, 2), c.weight(1, 2, 2)), "needs a fixed size"),
        (
            lambda c: c.AveragePool(
                c.data(1, 1, 6), kernel_shape=[2], dilations=[2], strides=[2], ceil_mode=1, count_include_pad=1
            ),
            "disagree",
        ),
    ],
)
def test_refusal(warm_project, make, message):
    case = Case()
    model = case.finish(make(case))
    assert message in refusal(warm_project, model, attributes=case.dims(at_run_time=True))
