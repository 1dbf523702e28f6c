"""A job is a module with a function for each role. The functions meet by the names of what they send.

@main             the trainers' step, which carries the settings
@worker_N         a heterogeneous stage; it has a rank for each trainer, as @party_b has
@server           one update of the servers' state
@local_optimizer  in geo, the update that a trainer runs on its own copy
@startup          the trainers' first values, and @server_startup the servers'
"""

import re

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from ..define.definition import Op
from ..dist.program import is_local, mesh_of
from ..errors import PirkitError, ShapeError
from ..interface import Interface, interface
from ..ir.operation import DefinedOp, is_op
from ..ir.places import describe, place
from ..ir.program import functions, main_function, ops_in
from .settings import PS, Settings, settings_of

TRAINER, SERVER = "trainer", "server"
"""The axes of the trainers' and the servers' meshes."""
LOCAL_OPTIMIZER, STARTUP, SERVER_STARTUP, PARTY_B = "local_optimizer", "startup", "server_startup", "party_b"
HETER_PIPELINE = "heter_pipeline"


def worker_name(stage: int) -> str:
    return f"worker_{stage}"


def ops_of(function: func.FuncOp | None, *definitions: Op) -> list[DefinedOp]:
    found = ops_in(function.body.block) if function else ()
    return [op for op in found if isinstance(op, DefinedOp) and is_op(op, *definitions)]


def ranks_of(function: func.FuncOp | None) -> int:
    return 0 if function is None else mesh_of(function).size if is_local(function) else 1


class PsJob:
    """A view of a module, which follows any edit to it."""

    def __init__(self, module: ModuleOp) -> None:
        self.module = module

    @property
    def main(self) -> func.FuncOp:
        return main_function(self.module)

    def function(self, name: str) -> func.FuncOp | None:
        return next((each for each in functions(self.module) if each.sym_name.data == name), None)

    @property
    def server(self) -> func.FuncOp | None:
        return self.function(SERVER)

    @property
    def clients(self) -> list[func.FuncOp]:
        """The functions that share a trainer's step, in the order of their ranks."""
        others = (each for each in functions(self.module) if re.fullmatch(rf"worker_\d+|{PARTY_B}", each.sym_name.data))
        return [self.main, *others]

    @property
    def settings(self) -> Settings:
        try:
            return settings_of(self.main)
        except ShapeError as error:
            raise PirkitError(f"{describe(self.main)}: {error}") from None

    @property
    def has_roles(self) -> bool:
        return PS in self.main.attributes and (self.server is not None or len(self.clients) > 1)

    @property
    def is_unlinked(self) -> bool:
        """Whether the update has left the trainer, which does not yet send: its fetches are the server's inputs."""
        return self.server is not None and not is_local(self.main)

    def interface(self) -> Interface:
        """The inputs, state and results of the whole job. What its functions hand to each other is left out."""
        whole = Interface({}, {}, {}, {})
        for function in self.clients:
            for name, variables in vars(interface(function)).items():
                getattr(whole, name).update(variables)
        if self.server is not None:
            served = interface(self.server)
            for name in served.inputs:
                whole.fetches.pop(name, None)
            for name in ("state", "fetches", "writes"):
                getattr(whole, name).update(getattr(served, name))
        return whole


def is_job(module: ModuleOp) -> bool:
    """Whether the program is several functions, for ranks of different roles."""
    return PsJob(module).has_roles


def interface_of(module: ModuleOp) -> Interface:
    """What any program takes and gives, whether it is one function or a job."""
    if not is_job(module):
        return interface(main_function(module))
    return PsJob(module).interface()


def expect_no_job(module: ModuleOp, reader: str) -> None:
    """For what only Paddle reads."""
    marked = [function for function in functions(module) if PS in function.attributes]
    if marked and (is_job(module) or any(op.name.startswith("ps.") for op in marked[0].walk())):
        raise PirkitError(
            f"{place(module)}: a parameter-server job is not for {reader}, since Paddle's PIR has no ops for one; "
            "keep it as .mlir, and run it on the sim or the mpi engine"
        )
