// RUN: pirkit-opt %s --split-input-file --check -p matmul_transpose_fuse_pass | filecheck %s

// A transpose becomes a flag.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.transpose
// CHECK: pd_op.matmul(%0, %0, transpose_y = true)
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5, 8], dtype = float32) : tensor<2x5x8xf32>
  %1 = pd_op.transpose(%0, perm = [0, 2, 1]) : tensor<2x8x5xf32>
  %2 = pd_op.matmul(%0, %1) : tensor<2x5x5xf32>
  pd_op.fetch(%2, name = "out0")
  func.return
}

// -----

// Not one of the batch.
// CHECK-LABEL: func.func
// CHECK: pd_op.transpose
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5, 8], dtype = float32) : tensor<2x5x8xf32>
  %1 = pd_op.transpose(%0, perm = [1, 0, 2]) : tensor<5x2x8xf32>
  %2 = pd_op.parameter(name = "w0", shape = [8, 3], dtype = float32) : tensor<8x3xf32>
  %3 = pd_op.matmul(%1, %2) : tensor<5x2x3xf32>
  pd_op.fetch(%3, name = "out0")
  func.return
}
