"""The product of each group of rows with a matrix of its own."""
