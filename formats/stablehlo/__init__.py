"""StableHLO, made by running the ops' own kernels on JAX's tracers. Only `extra.py` may be imported without JAX."""
