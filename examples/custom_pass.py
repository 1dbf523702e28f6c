"""Define a pass, and have its rewrite checked."""

from dataclasses import dataclass

from pirkit.formats import parse
from pirkit.passes import Pass, PassManager
from pirkit.runtime import Checker


@dataclass(frozen=True)
class RemoveIdleDropout(Pass):
    """Remove dropouts that drop nothing."""

    name = "remove-idle-dropout"
    tolerance = 0

    below: float = 0.0

    def run(self, function, report):
        for op in [op for op in function.walk() if op.name == "pd_op.dropout"]:
            out, mask = op.results
            if op["mode"] == "upscale_in_train" and (op["is_test"] or op["p"] <= self.below) and not mask.uses:
                out.replace_all_uses_with(op["x"])
                op.parent.erase_op(op)
                report.count("removed")


PROGRAM = """
func.func @main() {
  %x = pd_op.data(name = "x", shape = [4], dtype = float32) : tensor<4xf32>
  %y, %mask = pd_op.dropout(%x, is_test = true, mode = "upscale_in_train") : tensor<4xf32>, tensor<4xui8>
  pd_op.fetch(%y, name = "y")
  func.return
}
"""

if __name__ == "__main__":
    program = parse(PROGRAM)
    context = PassManager([RemoveIdleDropout()]).apply(program, after_each=Checker(program).check_pass)
    print(context.reports[0].applied["removed"], "removed")
