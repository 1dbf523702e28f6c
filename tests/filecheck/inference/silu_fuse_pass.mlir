// RUN: pirkit-opt %s --split-input-file --check -p silu_fuse_pass | filecheck %s

// x times its sigmoid.
// CHECK-LABEL: func.func
// CHECK: pd_op.silu
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5, 8], dtype = float32) : tensor<2x5x8xf32>
  %1 = pd_op.sigmoid(%0) : tensor<2x5x8xf32>
  %2 = pd_op.multiply(%0, %1) : tensor<2x5x8xf32>
  pd_op.fetch(%2, name = "out0")
  func.return
}

// -----

// The sigmoid of something else.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.silu
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5, 8], dtype = float32) : tensor<2x5x8xf32>
  %1 = pd_op.relu(%0) : tensor<2x5x8xf32>
  %2 = pd_op.sigmoid(%1) : tensor<2x5x8xf32>
  %3 = pd_op.multiply(%0, %2) : tensor<2x5x8xf32>
  pd_op.fetch(%3, name = "out0")
  func.return
}
