"""Element-wise functions, reductions and transforms."""
