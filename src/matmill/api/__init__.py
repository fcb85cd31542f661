"""What users call: check the arguments, find the program in the cache, and run it."""
