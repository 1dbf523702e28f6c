"""The candidates, and a quick estimate of each from one block of each kind."""
