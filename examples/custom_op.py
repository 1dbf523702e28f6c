"""Define an op, and get its syntax, verifier, gradient and sharding."""

import numpy as np
from pirkit.dialects import Dims, Float, op, same
from pirkit.formats import Plan, parse
from pirkit.passes import apply_plan
from pirkit.runtime import Checker


@op
def weighted_squares(x: Float, weight: Float, *, shift: float = 0.0):
    return np.square(x - shift) @ weight


@weighted_squares.dims
def _(x, weight):
    features = same(x.dims[-1], weight.dims[0])
    return Dims(x.like(x.dims[:-1]), reduced=[features])


@weighted_squares.grad("x weight")
def _(x: Float, weight: Float, out_grad: Float, *, shift: float = 0.0):
    spread = out_grad[..., None] * (x - shift)
    return 2 * spread * weight, (spread * (x - shift)).sum(tuple(range(x.ndim - 1)))


PROGRAM = """
func.func @main() {
  %x = pd_op.data(name = "x", shape = [4, 7], dtype = float32) : tensor<4x7xf32>
  %w = pd_op.parameter(name = "w", shape = [7], dtype = float32) : tensor<7xf32>
  %y = pd_op.weighted_squares(%x, %w, shift = 0.5) : tensor<4xf32>
  %dx, %dw = pd_op.weighted_squares_grad(%x, %w, %y, shift = 0.5) : tensor<4x7xf32>, tensor<7xf32>
  pd_op.fetch(%y, name = "y")
  pd_op.fetch(%dw, name = "dw", col = 1)
  func.return
}
"""

if __name__ == "__main__":
    program = parse(PROGRAM)
    apply_plan(program, Plan.of({"mesh": {"mp": 3}, "shard": {"w": ["mp"]}}), after_each=Checker(program).check_pass)
    print(program, "\nThe results are equal on 3 ranks.")
