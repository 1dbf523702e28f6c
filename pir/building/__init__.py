"""The calls and operators that add ops."""
