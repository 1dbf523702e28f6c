"""The IR: its types, its ops as xDSL sees them, their syntax, and the builder."""
