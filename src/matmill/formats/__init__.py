"""How an operand is stored, and how generated code reads it."""
