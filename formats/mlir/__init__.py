"""The `.mlir` form."""
