"""Seeded models of one layer, of any size."""

import random

from support.nets import Net


def _window(choose, rank, pads_below_kernel=False):
    kernel = [choose.choice([1, 1, 2, 3, 3, 3, 5, 7, 13][: 9 if rank < 3 else 6]) for _ in range(rank)]
    dilations = [choose.choice([1, 1, 1, 2, 3]) for _ in range(rank)]
    pads = [choose.randrange(k if pads_below_kernel else k + 2) * (choose.random() < 0.7) for k in kernel * 2]
    least = [
        max(1, (k - 1) * d + 1 - pads[n] - pads[rank + n])
        for n, (k, d) in enumerate(zip(kernel, dilations, strict=True))
    ]
    sizes = [size + choose.choice([0, 1, 2, 6, 13, 30][: 6 if rank < 3 else 4]) for size in least]
    return (
        sizes,
        kernel,
        {"strides": [choose.choice([1, 1, 2, 3]) for _ in kernel], "dilations": dilations, "pads": pads},
    )


def random_convolution(seed):
    choose, net = random.Random(seed), Net(seed)
    sizes, kernel, attributes = _window(choose, choose.choice([1, 2, 2, 2, 2, 3]))
    group, depth, per_group = choose.choice(
        [
            (1, choose.choice([1, 3, 16, 37]), choose.choice([1, 2, 7, 16, 24, 67, 130])),
            (choose.choice([2, 3, 5, 12]), choose.choice([1, 2, 4, 9]), choose.choice([1, 2, 3, 4, 8, 17])),
            (choose.choice([2, 7, 16, 40]), 1, 1),
        ]
    )
    x = net.input(choose.choice([1, 1, 3]), group * depth, *sizes)
    weights = net.weight(group * per_group, depth, *kernel)
    weights = net.input(*weights.shape) if choose.random() < 0.15 else weights
    y = net.Conv(x, weights, *[net.weight(group * per_group)] * choose.randrange(2), group=group, **attributes)
    return net.model(net.norm(y, group * per_group) if choose.random() < 0.4 else y)


def random_pooling(seed):
    choose, net = random.Random(seed), Net(seed, opset=22)
    sizes, kernel, attributes = _window(choose, choose.choice([1, 2, 2, 2, 3]), pads_below_kernel=True)
    # A window that holds only padding has no value to agree on.
    sizes = [max(size, dilation) for size, dilation in zip(sizes, attributes["dilations"], strict=True)]
    attributes |= {"kernel_shape": kernel, "ceil_mode": choose.randrange(2)}
    x = net.input(choose.choice([1, 2]), choose.choice([1, 3, 16, 21]), *sizes)
    if choose.random() < 0.5:
        return net.model(net.MaxPool(x, **attributes))
    disputed = attributes["ceil_mode"] and max(attributes["dilations"]) > 1
    return net.model(net.AveragePool(x, count_include_pad=choose.randrange(1 if disputed else 2), **attributes))


def random_gemm(seed):
    choose, net = random.Random(seed), Net(seed)
    m, n, k = (choose.choice([1, 1, 2, 7, 16, 33, 100, 257]) for _ in range(3))
    flips = {"transA": choose.randrange(2), "transB": choose.randrange(2)}
    shapes = [(m, k)[:: 1 - 2 * flips["transA"]], (k, n)[:: 1 - 2 * flips["transB"]]]
    shapes += choose.choice([[], [(n,)], [(m, 1)], [(m, n)], [()]])
    inputs = [choose.choice([net.input, net.weight])(*shape) for shape in shapes]
    y = net.Gemm(*inputs, alpha=choose.choice([1.0, 1.0, 0.5]), beta=choose.choice([1.0, 1.0, -2.0]), **flips)
    return net.model(net.norm(y, n) if choose.random() < 0.3 else y)
