"""Check that a rewrite keeps a program's results."""
