"""What `@op` is made of: signatures, dimension relations, bodies and calls."""
