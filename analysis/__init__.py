"""Facts about a program, each worked out in one place. Passes, writers, engines and the report ask here."""
