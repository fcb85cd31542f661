"""What users call: check the arguments, find or make a plan, and run it."""
