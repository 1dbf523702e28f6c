"""Whole tensors as terms, which are one object if they are known to be equal. It knows no op and no mesh."""
