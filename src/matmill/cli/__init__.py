"""The `matmill` command."""
