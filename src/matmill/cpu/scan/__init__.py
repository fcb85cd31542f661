"""Work that carries something along an axis: cumulative totals, and selection by a mask."""
