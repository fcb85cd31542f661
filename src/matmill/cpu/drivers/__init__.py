"""Generators of loop nests. A driver does the tasks of one kind of job."""
