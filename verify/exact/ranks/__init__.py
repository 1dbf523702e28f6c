"""How the values that ranks hold relate to whole tensors."""
