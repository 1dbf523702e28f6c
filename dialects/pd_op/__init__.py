"""The `pd_op` dialect, a module for each family of ops, in packages by topic. Importing a module defines its ops."""
