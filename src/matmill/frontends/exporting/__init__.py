"""From a front end's trace of a whole model to a `Program`."""
