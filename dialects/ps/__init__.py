"""The `ps` dialect: parameter-server jobs. Its ops are imported only for a program that is one."""
