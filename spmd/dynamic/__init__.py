"""Splitting dimensions whose sizes are known only at run time, where that takes more than one op's relation."""
