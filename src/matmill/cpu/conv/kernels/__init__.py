"""The generated code of convolutions."""
