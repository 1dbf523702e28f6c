"""Parameter-server passes. Each leaves a program that runs, and first runs the passes that it builds on."""
