"""The records that Python fills and generated code reads."""
