"""Pure decisions: the tile, the cache blocks, what is staged, and the split among threads."""
