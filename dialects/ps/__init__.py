"""The `ps` dialect: parameter-server jobs. Its modules are imported only for a program that is one."""

from xdsl.dialects.builtin import ModuleOp

from ..errors import PirkitError
from ..ir.program import Interface, functions, interface, main_function, place

PS = "ps"
"""The main function's attribute that holds a job's settings."""


def is_job(module: ModuleOp) -> bool:
    """Whether the program is several functions, for ranks of different roles."""
    if PS not in main_function(module).attributes:
        return False
    from .job import Job

    return Job(module).has_roles


def ports_of(module: ModuleOp) -> Interface:
    """What any program takes and gives, whether it is one function or a job."""
    if not is_job(module):
        return interface(main_function(module))
    from .job import Job

    return Job(module).interface()


def expect_no_job(module: ModuleOp, reader: str) -> None:
    """For what only Paddle reads."""
    marked = [function for function in functions(module) if PS in function.attributes]
    if marked and (is_job(module) or any(op.name.startswith("ps.") for op in marked[0].walk())):
        raise PirkitError(
            f"{place(module)}: a parameter-server job is not for {reader}, since Paddle's PIR has no ops for one; "
            "keep it as .mlir, and run it on the sim or the mpi engine"
        )
