"""Fused ops. Each is a body in other ops."""
