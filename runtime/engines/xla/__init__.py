"""XLA, through JAX."""
