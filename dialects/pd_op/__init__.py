"""The `pd_op` dialect, a module for each family of ops. Importing a module defines its ops."""
