"""Running a program: the call from Python, the worker pool and the scratch memory."""
