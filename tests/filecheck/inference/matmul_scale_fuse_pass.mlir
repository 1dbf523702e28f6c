// RUN: pirkit-opt %s --split-input-file --check -p matmul_scale_fuse_pass | filecheck %s

// The factor moves into the weight.
// CHECK-LABEL: func.func
// CHECK: pd_op.matmul
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5, 8], dtype = float32) : tensor<2x5x8xf32>
  %1 = pd_op.parameter(name = "w0", shape = [8, 3], dtype = float32) : tensor<8x3xf32>
  %2 = pd_op.matmul(%0, %1) : tensor<2x5x3xf32>
  %3 = pd_op.scale(%2, scale = 0.5) : tensor<2x5x3xf32>
  pd_op.fetch(%3, name = "out0")
  func.return
}

// -----

// A factor for each row cannot.
// CHECK-LABEL: func.func
// CHECK: pd_op.matmul
// CHECK: pd_op.multiply
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5, 8], dtype = float32) : tensor<2x5x8xf32>
  %1 = pd_op.parameter(name = "w0", shape = [8, 3], dtype = float32) : tensor<8x3xf32>
  %2 = pd_op.matmul(%0, %1) : tensor<2x5x3xf32>
  %3 = pd_op.parameter(name = "w1", shape = [5, 1], dtype = float32) : tensor<5x1xf32>
  %4 = pd_op.multiply(%2, %3) : tensor<2x5x3xf32>
  pd_op.fetch(%4, name = "out0")
  func.return
}
