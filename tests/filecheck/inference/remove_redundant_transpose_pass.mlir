// RUN: pirkit-opt %s --split-input-file --check -p remove_redundant_transpose_pass | filecheck %s

// Transposes cancel.
// CHECK-LABEL: func.func
// CHECK: pd_op.relu
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5, 8], dtype = float32) : tensor<2x5x8xf32>
  %1 = pd_op.relu(%0) : tensor<2x5x8xf32>
  %2 = pd_op.transpose(%1, perm = [1, 2, 0]) : tensor<5x8x2xf32>
  %3 = pd_op.transpose(%2, perm = [2, 0, 1]) : tensor<2x5x8xf32>
  pd_op.fetch(%3, name = "out0")
  func.return
}

// -----

// One that moves elements is no reshape.
// CHECK-LABEL: func.func
// CHECK: pd_op.transpose
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5, 8], dtype = float32) : tensor<2x5x8xf32>
  %1 = pd_op.transpose(%0, perm = [0, 2, 1]) : tensor<2x8x5xf32>
  pd_op.fetch(%1, name = "out0")
  func.return
}
