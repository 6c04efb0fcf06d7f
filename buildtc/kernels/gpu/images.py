"""Operands that are images. An image is a flat buffer cut into rows, so the schedules need not know of it."""

from __future__ import annotations

from collections.abc import Sequence

from buildtc.artifacts.expressions import Expr
from buildtc.artifacts.scopes import TEXEL
from buildtc.kernels.builder import Builder
from buildtc.kernels.ir import SHARED, Extract, ReadImage, Var, WriteImage


class ImageBuilder(Builder):
    """Turns the loads and stores of image operands into reads and writes of whole pixels."""

    def __init__(self, dtypes: Sequence[str], widths: Sequence[int]) -> None:
        super().__init__(dtypes)
        self._widths = widths

    def can_keep(self, operand: int) -> bool:
        return super().can_keep(operand) and not self._widths[operand]

    def load(self, operand: int, offset: Expr, lanes: int = 1, active: int = 1, fill: float = 0.0) -> Var:
        if operand <= SHARED or not self._widths[operand]:
            return super().load(operand, offset, lanes, active, fill)
        if lanes == active == TEXEL and offset.is_multiple_of(TEXEL):
            return self._pixel(operand, offset // TEXEL)
        pixels: dict[Expr, Var] = {}
        elements = []
        for position in (offset + lane for lane in range(active)):
            if position // TEXEL not in pixels:
                pixels[position // TEXEL] = self._pixel(operand, position // TEXEL)
            elements.append(self.variable(1, "float32"))
            self.body.append(Extract(elements[-1], pixels[position // TEXEL], position % TEXEL))
        return self.join(elements, lanes, fill) if lanes > 1 else elements[0]

    def store(self, operand: int, offset: Expr, value: Var, active: int) -> None:
        """The planner makes an image only of a result whose partial pixels end in padding."""
        if operand <= SHARED or not self._widths[operand]:
            super().store(operand, offset, value, active)
            return
        assert offset.is_multiple_of(TEXEL)
        if value.lanes != TEXEL:
            value = self.shuffle(value, [lane % value.lanes for lane in range(TEXEL)])
        self.body.append(WriteImage(operand, *self._coordinates(operand, offset // TEXEL), value))

    def _pixel(self, operand: int, number: Expr) -> Var:
        target = self.variable(TEXEL, "float32")
        self.body.append(ReadImage(target, operand, *self._coordinates(operand, number)))
        return target

    def _coordinates(self, operand: int, number: Expr) -> tuple[Expr, Expr]:
        return number % self._widths[operand], number // self._widths[operand]
