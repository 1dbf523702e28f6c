"""pirkit as a part of another xDSL compiler, which has a dialect, a pass and a pipeline of its own."""

import numpy as np
from pirkit.dialects import Builder, pd
from pirkit.runtime import run
from xdsl import irdl
from xdsl.context import Context
from xdsl.ir import Dialect
from xdsl.parser import Parser
from xdsl.passes import ModulePass, PassPipeline
from xdsl.rewriter import Rewriter
from xdsl.universe import Universe


@irdl.irdl_op_definition
class DenseOp(irdl.IRDLOperation):
    name = "toy.dense"
    x, weight, bias = irdl.operand_def(), irdl.operand_def(), irdl.operand_def()
    out = irdl.result_def()


class LowerToy(ModulePass):
    name = "lower-toy"

    def apply(self, ctx, op):
        for dense in [inner for inner in op.walk() if isinstance(inner, DenseOp)]:
            with Builder(dense):
                out = pd.relu(pd.matmul(dense.x, dense.weight) + dense.bias)
            Rewriter.replace_op(dense, [], [out.value])


SOURCE = """
func.func @main() {
  %x = pd_op.data(name = "x", shape = [2, 3], dtype = float32) : tensor<2x3xf32>
  %w = pd_op.parameter(name = "w", shape = [3, 4], dtype = float32) : tensor<3x4xf32>
  %b = pd_op.parameter(name = "b", shape = [4], dtype = float32) : tensor<4xf32>
  %y = "toy.dense"(%x, %w, %b) : (tensor<2x3xf32>, tensor<3x4xf32>, tensor<4xf32>) -> tensor<2x4xf32>
  %z = "toy.dense"(%x, %w, %b) : (tensor<2x3xf32>, tensor<3x4xf32>, tensor<4xf32>) -> tensor<2x4xf32>
  %sum = pd_op.add(%y, %z) : tensor<2x4xf32>
  pd_op.fetch(%sum, name = "sum")
  func.return
}
"""

if __name__ == "__main__":
    # Installing pirkit put its dialects and passes beside xDSL's own.
    everything, context = Universe.get_multiverse(), Context()
    for name, factory in everything.all_dialects.items():
        context.register_dialect(name, factory)
    context.load_dialect(Dialect("toy", [DenseOp]))
    passes = everything.all_passes | {LowerToy.name: lambda: LowerToy}

    module = Parser(context, SOURCE).parse_module()
    PassPipeline.parse_spec(passes, "lower-toy,cse,fuse-gemm-epilogue").apply(context, module)
    module.verify()
    print(module)

    x, w, b = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in [(2, 3), (3, 4), (4,)])
    np.testing.assert_allclose(
        run(module, {"x": x}, {"w": w, "b": b}).outputs["sum"], 2 * np.maximum(x @ w + b, 0), 1e-5
    )
    print("The result equals NumPy's.")
