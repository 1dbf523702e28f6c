"""One rank's program, in ops that Paddle has."""
