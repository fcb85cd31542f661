"""The driver's innermost loops: the dot kernel on every tile of a block, for one chunk of k."""

from matmill.cpu.gemm.kernels.tile import DOT, DotCall
from matmill.cpu.gemm.records import (
    FIRST_COLUMN,
    FIRST_ROW,
    LEFTOVER,
    NARROW,
    NO_OPERAND,
    WIDE,
    Place,
    Product,
)
from matmill.cpu.runtime.item import Item
from matmill.jit.values import Operand, Value


class Walk:
    """Down each panel, its weights stay in L1. Sideways, the result is written in long runs."""

    def __init__(
        self,
        item: Item,
        product: Product,
        shape: tuple[Value, Value],
        along_k: tuple[Value, Value, Value],
        is_triangle: bool,
    ) -> None:
        """`along_k` is where the item starts, where this chunk does, and where the item ends."""
        first, k, end = along_k
        self.fn, self.item, self.product = item.fn, item, product
        rows, self.columns = shape
        #: For a triangle: the row of the block at which the diagonal meets its first column.
        self.diagonal = item.number(FIRST_COLUMN) - item.number(FIRST_ROW) if is_triangle else None
        self.tiles = rows // product.tile_rows
        self.passes = (rows + product.tile_rows - 1) // product.tile_rows
        self.chunk, self.last = k // product.chunk, k + product.chunk >= end
        self.call = DotCall(self.fn.stack(DotCall.size))
        self.call.depth, self.call.warms = (end - k).at_most(product.chunk), product.warms

        # A later segment has sums of its own, and its last chunk adds them to the total.
        total, is_later = item.address(product.sums.operand), k >= first + product.segment
        sums = total + is_later.select(product.segment_stride, 0)
        joins = is_later & (self.last | ((k + product.chunk) % product.segment == 0))
        stores = self.last & (product.out.operand != NO_OPERAND)
        adds = self.last & (product.addend.operand != NO_OPERAND)
        out = Place(stores.select(product.out.address, product.sums.address))
        addend = Place(adds.select(product.addend.address, product.sums.address))
        #: Where each operand but rhs goes in the call, how it moves, and where it starts.
        self.operands = [
            (self.call.lhs, product.lhs, self._start(product.lhs, self.chunk)),
            (self.call.partial, product.sums, (k % product.segment != 0).select(sums, 0)),
            (self.call.addend, addend, (adds | joins).select(item.address(addend.operand), 0)),
            (self.call.out, out, (stores | joins).select(item.address(out.operand), sums)),
        ]
        for rows_of, place, _ in self.operands:
            rows_of.stride, rows_of.step, rows_of.next = place.stride, place.step, place.next

    def downwards(self) -> None:
        fn, product, call = self.fn, self.product, self.call
        with fn.loop((self.columns + product.panel_width - 1) // product.panel_width) as panel:
            narrow = self._aim_rhs(panel)
            rhs, passes = product.rhs[narrow], self._passes_down(panel)
            call.rhs.next = rhs.next

            # The passes over this panel share the prefetching of the next.
            following = self.last.select(
                self._start(product.rhs, 0) + product.next_block,
                self._start(product.rhs, self.chunk + 1),
            )
            more = (panel + 1) * product.panel_width < self.columns
            near = product.lookahead != 0
            ahead = near.select(
                call.rhs.start + product.lookahead,
                more.select(call.rhs.start + rhs.panel, following),
            )
            share = (rhs.stride + passes - 1) // passes.at_least(1)
            call.ahead.stride = near.select(rhs.stride, share)
            call.ahead.next = near.select(0, call.ahead.stride * (call.depth // product.step_depth))

            whole = self.tiles.at_most(passes)
            for tile, end, kernel in ((0, whole, 0), (self.tiles, passes, LEFTOVER)):
                with fn.when(end > tile):
                    call.ahead.start = ahead + call.ahead.next * tile
                    self._run(narrow * NARROW + kernel, tile, panel, end - tile)

    def sideways(self) -> None:
        fn, product, call = self.fn, self.product, self.call
        whole = self.columns // product.panel_width
        with fn.loop(self.passes) as tile:
            kernel, panel = (tile < self.tiles).select(0, LEFTOVER), fn.variable(0)
            if self.diagonal is not None:
                below = (tile * product.tile_rows - self.diagonal).at_least(0)
                panel.value = below // product.panel_width
            with fn.repeat(lambda: panel.value * product.panel_width < self.columns):
                narrow = self._aim_rhs(panel.value)
                wide = (product.span > 1) & (panel.value + product.span <= whole)
                span = wide.select(product.span, 1)
                for rows, place, _ in self.operands:
                    rows.next = place.panel * span
                call.rhs.next = call.ahead.next = product.rhs.panel * span
                near = product.lookahead != 0
                call.ahead.start = call.rhs.start + near.select(product.lookahead, call.rhs.next)
                call.ahead.stride = call.rhs.stride
                with fn.when(product.looks_below != 0):
                    lhs = product.lhs
                    next_rows = self._start(lhs, self.chunk) + lhs.next * (tile + 1)
                    call.ahead.start = next_rows + lhs.stride * panel.value
                    call.ahead.stride, call.ahead.next = lhs.step, lhs.stride
                count = ((whole - panel.value) // span).at_least(1)
                self._run(wide.select(WIDE, narrow * NARROW + kernel), tile, panel.value, count)
                panel.value += count * span

    def _passes_down(self, panel: Value) -> Value:
        """How many tiles of that panel are wanted."""
        if self.diagonal is None:
            return self.passes
        height, width = self.product.tile_rows, self.product.panel_width
        rows = (self.diagonal + ((panel + 1) * width).at_most(self.columns)).at_least(0)
        return ((rows + height - 1) // height).at_most(self.passes)

    def _aim_rhs(self, panel: Value) -> Value:
        """Gives 1 if the panel is narrow, and else 0."""
        product, call = self.product, self.call
        call.columns = (self.columns - panel * product.panel_width).at_most(product.panel_width)
        narrow = (call.columns < product.panel_width).select(1, 0)
        place = product.rhs[narrow]
        call.rhs.start = self._start(place, self.chunk) + panel * place.panel
        call.rhs.stride, call.rhs.step = place.stride, place.step
        return narrow

    def _run(self, kernel: Value, tile: Operand, panel: Value, count: Value) -> None:
        for rows, place, start in self.operands:
            rows.start = (start != 0).select(start + (place.next * tile + place.panel * panel), 0)
        self.call.tiles = count
        self.fn.call(self.product.dots[kernel].value, DOT, self.call.address)

    def _start(self, place: Place, chunk: Operand) -> Value:
        return self.item.address(place.operand) + place.chunk * chunk
