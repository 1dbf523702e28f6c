// RUN: pirkit-opt %s --split-input-file --check -p shape_optimization_pass | filecheck %s

// A static size is a number, and then an attribute.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.shape64
// CHECK: pd_op.arange(start = 0.0, end = 8.0
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [-1, 5, 8], dtype = float32) : tensor<?x5x8xf32>
  %1 = pd_op.shape64(%0) : tensor<3xi64>
  %2 = pd_op.slice(%1, axes = [0], starts = [2], ends = [3], decrease_axis = [0]) : tensor<i64>
  %3 = pd_op.arange(start = 0.0, end = %2, step = 1.0, dtype = float32) : tensor<?xf32>
  %4 = pd_op.add(%0, %3) : tensor<?x5x8xf32>
  pd_op.fetch(%4, name = "out0")
  func.return
}

// -----

// The batch size is not.
// CHECK-LABEL: func.func
// CHECK: pd_op.shape64
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [-1, 5, 8], dtype = float32) : tensor<?x5x8xf32>
  %1 = pd_op.shape64(%0) : tensor<3xi64>
  %2 = pd_op.slice(%1, axes = [0], starts = [0], ends = [1], decrease_axis = [0]) : tensor<i64>
  %3 = pd_op.cast(%2, dtype = float32) : tensor<f32>
  %4 = pd_op.multiply(%0, %3) : tensor<?x5x8xf32>
  pd_op.fetch(%4, name = "out0")
  func.return
}
