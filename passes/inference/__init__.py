"""Passes that prepare a trained program for deployment, under the names of Paddle's inference passes."""
