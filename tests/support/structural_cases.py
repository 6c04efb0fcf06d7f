"""Seeded models for the operators that resample, index, sort or unroll, each with inputs that suit it."""

import random

import numpy as np
from onnx import helper

from support.nets import Net

NUMBERS = ["float32", "float64", "int32", "int64"]


class Case(Net):
    """`data` adds an input, and remembers its value. Sizes made by `size` can be left open until run time."""

    def __init__(self, seed=0, opset=19):
        super().__init__(seed, opset)
        self.choose, self.feeds, self.open = random.Random(seed), {}, {}

    def size(self, least=1, most=9):
        name = f"n{len(self.open)}"
        self.open[name] = self.choose.randint(least, most)
        return name

    def extents(self, shape):
        return [self.open.get(extent, extent) for extent in shape]

    def given(self, array, shape=None):
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.feeds[name := self.input(*(array.shape if shape is None else shape), dtype=dtype)] = array
        return name

    def data(self, *shape, dtype="float32"):
        values = self.random.standard_normal(self.extents(shape)) * (1 if dtype.startswith("float") else 3)
        return self.given(np.asarray(abs(values) if dtype.startswith("uint") else values).astype(dtype), shape)

    def integers(self, least, end, *shape, dtype="int64"):
        return self.given(self.random.integers(least, end, self.extents(shape)).astype(dtype), shape)

    def some(self, count, least, most):
        return [self.choose.randint(least, most) for _ in range(count)]

    def options(self, **choices):
        return {name: self.choose.choice(list(values)) for name, values in choices.items()}

    def finish(self, outputs):
        model = self.model(*([outputs] if isinstance(outputs, str) else outputs))
        for output in model.graph.output:
            output.ClearField("type")
        return model

    def dims(self, at_run_time):
        sizes = (f'"{name}": {f"up_to({size + 5})" if at_run_time else size}' for name, size in self.open.items())
        return f"dims = {{{', '.join(sizes)}}}"


def resize(c):
    x, mode = (
        c.data(c.size(1, 2), c.choose.choice([1, 3, 20]), c.size(3), c.size(3)),
        c.choose.choice(["nearest", "linear", "cubic"]),
    )
    options = c.options(
        coordinate_transformation_mode=[
            "half_pixel",
            "half_pixel_symmetric",
            "pytorch_half_pixel",
            "align_corners",
            "asymmetric",
        ],
        nearest_mode=["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
        antialias=[0, int(mode != "nearest")],
        exclude_outside=[0, int(mode == "cubic")],
        cubic_coeff_a=[-0.75, -0.5],
    )
    if c.choose.random() < 0.5:
        return c.Resize(x, "", "", c.some(2, 1, 20), axes=[3, 2], mode=mode, **options)
    return c.Resize(x, "", np.float32([1, 1, *c.choose.choices([0.5, 0.75, 1, 1.5, 2, 4], k=2)]), mode=mode, **options)


def conv_transpose(c):
    rank, groups, depth, members = (
        c.choose.choice([1, 2, 2, 3]),
        c.choose.choice([1, 1, 3]),
        *c.choose.choices([1, 4, 17], k=2),
    )
    x, kernel, strides = (
        c.data(c.size(1, 2), groups * depth, *(c.size(3, 6) for _ in range(rank))),
        c.some(rank, 1, 4),
        c.some(rank, 1, 4),
    )
    options = {
        "dilations": c.some(rank, 1, 3),
        "pads": c.some(2 * rank, 0, 1),
        "output_padding": [c.choose.randrange(s) for s in strides],
    }
    if c.choose.random() < 0.3:
        kernel, options = (
            [stride + c.choose.randrange(3) for stride in strides],
            c.options(auto_pad=["SAME_UPPER", "SAME_LOWER", "VALID"]),
        )
    weights = c.choose.choice([c.weight, c.weight, c.data])(groups * depth, members, *kernel)
    return c.Relu(c.ConvTranspose(x, weights, c.weight(groups * members), group=groups, strides=strides, **options))


def col2im(c):
    kernel, strides, dilations, pads = c.some(2, 1, 3), c.some(2, 1, 3), c.some(2, 1, 2), c.some(4, 0, 1)
    places = (np.array([6, 7]) + pads[:2] + pads[2:] - (np.array(kernel) - 1) * dilations - 1) // strides + 1
    x = c.data(c.size(1, 2), 3 * kernel[0] * kernel[1], int(places.prod()))
    return c.Col2Im(x, [6, 7], kernel, strides=strides, dilations=dilations, pads=pads)


def gather(c):
    rows, columns = c.size(), c.size(3)
    x, most = c.data(rows, columns, 4, dtype=c.choose.choice([*NUMBERS, "bool", "float16", "uint8"])), c.open[columns]
    return [
        c.GatherElements(x, c.integers(-most, most, rows, 5, 3, dtype="int32"), axis=1),
        c.GatherND(x, c.integers(-3, 3, rows, 2, c.choose.choice([1, 2])), batch_dims=1),
        c.ReverseSequence(x, c.integers(0, most + 1, rows), batch_axis=0, time_axis=1),
    ]


def scatter(c):
    rows, count, dtype = c.size(3), c.size(), c.choose.choice(NUMBERS)
    x, options = c.data(rows, 6, dtype=dtype), c.options(reduction=["none", "add", "mul", "max", "min"])
    return [
        c.ScatterElements(x, c.integers(-3, 3, count, 5), c.data(count, 5, dtype=dtype), **options),
        c.ScatterND(x, c.integers(-3, 3, count, 1), c.data(count, 6, dtype=dtype), **options),
    ]


def top_k(c):
    size = c.size(1, c.choose.choice([5, 70]))
    x = c.integers(-9, 9, c.size(1, 3), size, 2, dtype=c.choose.choice(NUMBERS))
    return c.TopK(x, [c.choose.randint(1, c.open[size])], axis=1, outputs=2, **c.options(largest=[0, 1]))


def cumulative(c):
    x = c.data(c.size(), c.size(), 3, dtype=c.choose.choice(NUMBERS))
    return [c.CumSum(x, np.int64(axis), **c.options(exclusive=[0, 1], reverse=[0, 1])) for axis in (0, -2, 2)]


def einsum(c):
    equation = c.choose.choice(
        [
            "bij,bjk->bik",
            "bhid,bhjd->bhij",
            "ii->i",
            "i,j",
            "...ij,jk",
            "ij,jk,kl->li",
            "ijk->j",
            "i,i",
            "bi,ikj,bj->bk",
            "ij,k->k",
        ]
    )
    given = equation.split("->")[0].replace("...", "bh")
    sizes = {letter: c.size() for letter in sorted(set(given) - {","})}
    return c.Einsum(*(c.data(*map(sizes.get, term)) for term in given.split(",")), equation=equation)


def patterns(c):
    x, wanted = c.data(c.size(1, 2), 8, c.size(), c.size()), c.integers(-7, 7, c.size(), 2)
    spread = c.DepthToSpace(x, blocksize=2, **c.options(mode=["DCR", "CRD"]))
    return [
        spread,
        c.SpaceToDepth(spread, blocksize=2),
        c.Tile(x, c.some(4, 1, 2)),
        c.Trilu(x, c.integers(-3, 3), **c.options(upper=[0, 1])),
        c.EyeLike(wanted, k=-1),
        c.OneHot(wanted, np.int64(5), c.data(2), **c.options(axis=[0, 1, -1])),
    ]


def pools(c):
    x = c.integers(-9, 9, c.size(1, 2), 3, c.size(3), c.size(3), dtype="float32")
    window = {"kernel_shape": c.some(2, 2, 3), "strides": c.some(2, 1, 2), "pads": c.some(4, 0, 1)}
    pooled, places = c.MaxPool(x, outputs=2, **window)
    return [
        c.MaxPool(x, outputs=2, storage_order=1, **window)[1],
        c.MaxUnpool(pooled, places, c.Shape(x), **window),
        places,
        c.LpPool(x, **window, **c.options(p=[1, 2, 3])),
        c.GlobalLpPool(x, **c.options(p=[1, 2, 3])),
    ]


def grid_sample(c):
    c.opset, batch, mode = 20, c.size(1, 2), c.choose.choice(["nearest", "linear", "cubic"])
    options = c.options(align_corners=[0, 1], padding_mode=["zeros", "border", "reflection"])
    return c.GridSample(c.data(batch, 3, c.size(2), c.size(2)), c.data(batch, c.size(), 5, 2), mode=mode, **options)


def roi_align(c):
    x, count = c.data(2, 3, c.size(3), c.size(3)), c.size()
    boxes = c.given(np.sort(c.random.uniform(-4, 20, (c.open[count], 4)).astype(np.float32)), [count, 4])
    options = c.options(
        mode=["avg", "max"], coordinate_transformation_mode=["half_pixel", "output_half_pixel"], sampling_ratio=[1, 2]
    )
    return c.RoiAlign(x, boxes, c.integers(0, 2, count), output_height=2, output_width=3, spatial_scale=0.5, **options)


def deform_conv(c):
    (groups, sets), (batch, height, width) = c.some(2, 1, 2), (c.size(1, 2), c.size(), c.size())
    x, offsets, mask = (c.data(batch, channels, height, width) for channels in (4, sets * 18, sets * 9))
    return c.DeformConv(
        x, c.weight(6, 4 // groups, 3, 3), offsets, c.weight(6), mask, pads=[1] * 4, group=groups, offset_group=sets
    )


def fourier(c):
    real, full = (
        c.data(c.size(1, 2), c.choose.randint(2, 20), 3, 1),
        c.data(c.size(1, 2), 3, c.choose.randint(2, 20), 2),
    )
    return [
        c.DFT(real, np.int64(c.choose.randint(2, 20)), **c.options(onesided=[0, 1])),
        c.DFT(full, axis=2),
        c.STFT(c.data(2, c.size(12, 40), 1), np.int64(3), c.weight(12), **c.options(onesided=[0, 1])),
    ]


def recurrent(c):
    op_type, gates, options = c.choose.choice(
        [
            ("RNN", 1, {}),
            ("GRU", 3, c.options(linear_before_reset=[0, 1])),
            ("LSTM", 4, c.options(input_forget=[0, 0, 1])),
        ]
    )
    options |= c.options(direction=["forward", "reverse", "bidirectional"]) | c.choose.choice([{}, {"clip": 0.5}])
    count, batch = 1 + (options["direction"] == "bidirectional"), c.size(1, 3)
    inputs = [
        c.data(3, batch, 4),
        c.weight(count, gates * 5, 4),
        c.weight(count, gates * 5, 5),
        c.weight(count, gates * 10),
    ]
    inputs += [c.integers(0, 4, batch, dtype="int32") if c.choose.random() < 0.5 else "", c.data(count, batch, 5)]
    inputs += [c.data(count, batch, 5), c.weight(count, 15)] if gates == 4 else []
    return getattr(c, op_type)(*inputs, hidden_size=5, outputs=2 + (gates == 4), **options)


def algebra(c):
    side, zero = c.choose.randint(1, 5), c.integers(0, 256, dtype="uint8")
    image, matrix = (c.integers(0, 256, *shape, dtype="uint8") for shape in ([1, 2, c.size(2), 5], [c.size(), 5]))
    x = c.data(c.size(2), 3, c.size())
    return [
        c.Det(c.data(c.size(), side, side)),
        c.ConvInteger(image, c.integers(0, 256, 3, 2, 2, 2, dtype="uint8"), zero, zero, pads=[1] * 4),
        c.MatMulInteger(matrix, c.integers(0, 256, 5, 3, dtype="uint8"), zero, c.integers(0, 256, 3, dtype="uint8")),
        *c.BatchNormalization(x, *(c.weight(3) for _ in range(4)), training_mode=1, outputs=3),
    ]


FAMILIES = [
    resize,
    conv_transpose,
    col2im,
    gather,
    scatter,
    top_k,
    cumulative,
    einsum,
    patterns,
    pools,
    grid_sample,
    roi_align,
    deform_conv,
    fourier,
    recurrent,
    algebra,
]
