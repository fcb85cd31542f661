"""The shapes of tile that the GPU's transposing kernel can take."""

import os
import re
from typing import NamedTuple

_VARIABLE = "MATMILL_TRANSPOSE_TILE"


class TileShape(NamedTuple):
    side: int
    #: Rows of threads. Each thread moves `side // rows` accesses.
    rows: int
    #: Unused columns in shared memory, which spread a column over the banks.
    padding: int
    #: Items in one access to global memory.
    width: int

    def __str__(self) -> str:
        return f"{self.side}x{self.rows}-p{self.padding}-v{self.width}"

    @property
    def threads(self) -> tuple[int, int]:
        return self.side // self.width, self.rows

    @property
    def shared_items(self) -> int:
        return self.side * (self.side + self.padding)


#: By item size, the best first: a warp's access covers whole 128-byte lines.
_DEFAULTS = {
    1: (TileShape(128, 8, 4, 4), TileShape(32, 8, 1, 4)),
    2: (TileShape(64, 8, 2, 2), TileShape(32, 8, 1, 2)),
    4: (TileShape(64, 8, 1, 2), TileShape(32, 8, 1, 1)),
    8: (TileShape(32, 8, 1, 1),),
    16: (TileShape(32, 8, 1, 1), TileShape(16, 8, 1, 1)),
}


def chosen_tiles() -> tuple[TileShape, ...] | None:
    """What the environment asks for: one tile, none for the general kernel, or None for no wish."""
    name = os.environ.get(_VARIABLE, "").strip()
    if name in ("", "generic"):
        return () if name else None
    if match := re.fullmatch(r"(8|16|32|64|128)x(1|2|4|8|16|32)-p([0-8])-v([124])", name):
        tile = TileShape(*map(int, match.groups()))
        if tile.rows <= tile.side and tile.side // tile.width * tile.rows <= 1024:
            return (tile,)
    raise ValueError(
        f"{_VARIABLE} is {name!r}, but must be generic or TILExROWS-pPAD-vWIDTH, such as "
        "8x8-p1-v1, 16x8-p1-v1, 16x8-p1-v2, 32x8-p1-v1, 32x8-p1-v2 or 32x8-p1-v4. TILE is a power "
        "of two from 8 to 128, ROWS one up to TILE and 32, PAD up to 8, and WIDTH 1, 2 or 4"
    )


def tiles_for(size: int, shorter_side: int) -> tuple[TileShape, ...]:
    """The tiles to try in turn, for items of `size` bytes."""
    chosen = chosen_tiles()
    if chosen is not None:
        return chosen
    small = (TileShape(16, 8, 1, 1), TileShape(8, 8, 1, 1))
    return tuple(tile for tile in (*_DEFAULTS[size], *small) if tile.side <= 2 * shorter_side)
