"""Moves a vector to or from any pattern of offsets, by the cheapest means, touching nothing out of range."""

from __future__ import annotations

from buildtc.artifacts.expressions import ZERO, Expr, as_expr
from buildtc.kernels.builder import Builder
from buildtc.kernels.ir import Var

LANE = "lane"  # The symbol by which an offset differs from lane to lane.


def load(ir: Builder, operand: int, offset: Expr, lanes: int, active: int, fill: float) -> Var:
    """The lanes from `active` on hold `fill` if the offsets are adjacent, and otherwise anything."""
    stride = offset.stride(LANE)
    if stride == 0 and active > 1:
        return ir.shuffle(ir.load(operand, offset), [0] * lanes)
    if stride == 1 or active == 1:
        return ir.load(operand, offset.substitute({LANE: ZERO}), lanes, active, fill)
    offsets = _each_lane(offset, active)
    first, *_, last = sorted(offsets, key=lambda other: other.constant)
    span = last.constant - first.constant + 1
    if span <= 2 * lanes and all(other.terms == first.terms for other in offsets):
        nearby = ir.load(operand, first, lanes if span <= lanes else 2 * lanes, span)
        return ir.shuffle(nearby, [other.constant - first.constant for other in offsets] + [0] * (lanes - active))
    return ir.join([ir.load(operand, other) for other in offsets], lanes, fill)


def load_pairs(ir: Builder, operand: int, first: Expr, second: Expr, lanes: int, active: int) -> Var:
    """In each lane, the bits of two bfloat16s."""
    stride = first.stride(LANE)
    if second - first == 1 and stride == 0:
        return ir.shuffle(ir.load_bits(operand, first, "uint32"), [0] * lanes)
    if second - first == 1 and stride == 2:
        return ir.load_bits(operand, first.substitute({LANE: ZERO}), "uint32", lanes, active)
    low, high = (
        ir.compute("bitcast", load(ir, operand, o, lanes, active, 0.0), dtype="uint32") for o in (first, second)
    )
    return ir.compute("or", ir.compute("shr", low, 16), high)


def load_single(ir: Builder, operand: int, last: Expr, before: Expr, lanes: int, active: int) -> Var:
    """As `load_pairs`, with a zero for the second. One load of the pair that ends with it is the quickest."""
    return ir.compute("shr", load_pairs(ir, operand, before, last, lanes, active), 16)


def position(ir: Builder, value: Expr, lanes: int, active: int) -> Var:
    """The value of an expression in each lane."""
    if not value.uses(LANE):
        return ir.shuffle(ir.from_index(value), [0] * lanes)
    if isinstance(stride := value.stride(LANE), int):
        steps = ir.join([ir.constant(lane * stride, 1, "int64") for lane in range(active)], lanes, 0)
        return ir.compute("add", position(ir, value.substitute({LANE: ZERO}), lanes, active), steps)
    return ir.join([ir.from_index(each) for each in _each_lane(value, active)], lanes, 0)


def store(ir: Builder, operand: int, offset: Expr, value: Var, active: int) -> None:
    if active == 1 or offset.stride(LANE) == 1:
        ir.store(operand, offset.substitute({LANE: ZERO}), value, active)
        return
    for lane, place in enumerate(_each_lane(offset, active)):
        ir.store(operand, place, ir.shuffle(value, [lane]), 1)


def _each_lane(offset: Expr, active: int) -> list[Expr]:
    return [offset.substitute({LANE: as_expr(lane)}) for lane in range(active)]
