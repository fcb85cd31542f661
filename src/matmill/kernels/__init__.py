"""Generators of machine code: register tiles, staging, the finish, and the loops around them."""
