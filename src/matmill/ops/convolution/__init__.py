"""`conv`: a product whose rows are patches of the input, gathered block by block."""
