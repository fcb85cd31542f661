"""A graph as JSON, which is how a program keeps it. docs/programs.md has the format."""
