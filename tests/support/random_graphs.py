"""Seeded graphs that mix layers, branches and views, to catch faults in fusion, layout and memory reuse."""

import random

from support.nets import Net


def random_graph(seed):
    choose, net = random.Random(seed), Net(seed)
    shape = (choose.choice([1, 2]), choose.choice([1, 4, 6, 18]), choose.choice([3, 8, 12]), choose.choice([4, 10, 19]))
    values = [(net.input(*shape), shape)]
    for _ in range(choose.randrange(4, 22)):
        x, shape = choose.choice(values[-3:])
        alike = choose.choice([name for name, other in values if other == shape])
        values.append(choose.choice(_LAYERS)(net, choose, x, alike, *shape))
    outputs = [name for name, _ in values[1:-1] if choose.random() < 0.2]
    return net.model(values[-1][0], *outputs)


def _conv(net, choose, x, alike, n, c, h, w):
    filters, side = choose.choice([c, c, 5, 16, 20]), choose.choice([1, 3])
    y = net.conv(x, c, filters, (side, side), group=choose.choice([1, c]) if filters == c else 1, pads=[side // 2] * 4)
    return net.norm(y, filters) if choose.random() < 0.4 else y, (n, filters, h, w)


def _activation(net, choose, x, alike, *shape):
    return getattr(net, choose.choice(["LeakyRelu", "Sigmoid", "HardSwish", "Tanh", "Softmax"]))(x), shape


def _norm(net, choose, x, alike, *shape):
    return net.norm(x, shape[1]), shape


def _binary(net, choose, x, alike, *shape):
    op_type = choose.choice(["Add", "Max", "Mul"])
    return getattr(net, op_type)(x, net.Sigmoid(alike) if op_type == "Mul" else alike), shape


def _excite(net, choose, x, alike, *shape):
    return net.Mul(x, net.Sigmoid(net.conv(net.GlobalAveragePool(alike), shape[1], shape[1]))), shape


def _pool(net, choose, x, alike, n, c, h, w):
    pool = choose.choice([net.MaxPool, net.AveragePool])
    return pool(x, kernel_shape=[3, 3], pads=[1] * 4, strides=[1, 2]), (n, c, h, (w + 1) // 2)


def _concat(net, choose, x, alike, *shape):
    axis = 1 + shape[1:].index(min(shape[1:]))
    return net.Concat(x, alike, axis=axis), tuple(size * (1 + (dim == axis)) for dim, size in enumerate(shape))


def _transpose(net, choose, x, alike, *shape):
    order = [0, *choose.sample([1, 2, 3], 3)]
    return net.Transpose(x, perm=order), tuple(shape[dim] for dim in order)


def _reshape(net, choose, x, alike, n, *rest):
    shape = (n, *choose.sample(rest, 3))
    return net.Reshape(x, list(shape)), shape


def _slice(net, choose, x, alike, *shape):
    axis, step = choose.randrange(1, 4), choose.choice([-1, 2, -2])
    kept = tuple(-(-size // abs(step)) if dim == axis else size for dim, size in enumerate(shape))
    return net.Slice(x, [0 if step > 0 else -1], [999 * step], [axis], [step]), kept


def _pad(net, choose, x, alike, n, c, h, w):
    return net.Pad(x, [0, 0, 1, 0, 0, 1, 0, 2], mode=choose.choice(["constant", "edge"])), (n, c + 1, h + 1, w + 2)


def _matmul(net, choose, x, alike, n, c, h, w):
    if choose.random() < 0.5:
        return net.Add(net.MatMul(x, net.weight(w, 7)), net.weight(7)), (n, c, h, 7)
    return net.MatMul(net.Softmax(x), net.Transpose(alike, perm=[0, 1, 3, 2])), (n, c, h, h)


_LAYERS = [*[_conv] * 4, *[_activation, _binary] * 2, _norm, _excite, _pool, _concat]
_LAYERS += [_transpose, _reshape, _slice, _pad, _matmul]
