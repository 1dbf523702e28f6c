"""Pure IR as Paddle's JSON."""
