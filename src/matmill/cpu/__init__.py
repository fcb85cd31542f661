"""Planning, generating and running machine code."""
