"""Each fusion group as planned jobs."""
