"""Softmax and the norms, as exporters write them out."""


def loose_layer_norm(net, x, axis, length):
    centred = net.Sub(x, net.ReduceMean(x, [axis]))
    spread = net.Sqrt(net.Add(net.ReduceMean(net.Mul(centred, centred), [axis]), 1e-5))
    return net.Add(net.Mul(net.Div(centred, spread), net.weight(length, *[1] * (2 - axis))), 0.5)


def loose_rms_norm(net, x, axis, length):
    return net.Mul(x, net.Reciprocal(net.Sqrt(net.ReduceMean(net.Mul(x, x), [axis]))))


def loose_softmax(net, x, axis, length):
    powers = net.Exp(net.Sub(x, net.ReduceMax(x, [axis])))
    return net.Div(powers, net.ReduceSum(powers, [axis]))


def softmax(net, x, axis, length):
    return net.Softmax(x, axis=axis)


ROW_CASES = [
    (layer, shape, axis)
    for layer in (loose_layer_norm, loose_rms_norm, loose_softmax, softmax)
    for shape, axis in (((2, 3, 64), 2), ((3, 1, 37), 2), ((2, 5, 21), 1))
]
