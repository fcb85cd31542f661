"""The machine-independent IR that every front end builds."""
