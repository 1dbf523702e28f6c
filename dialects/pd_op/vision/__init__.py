"""Convolution, pooling and other ops on images."""
