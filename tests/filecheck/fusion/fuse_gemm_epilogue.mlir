// RUN: pirkit-opt %s --split-input-file --check -p fuse_gemm_epilogue | filecheck %s

// A linear layer with its relu, forward and backward.
// CHECK-LABEL: func.func
// CHECK: pd_op.fused_gemm_epilogue(%0, %1, %2, activation = "relu")
// CHECK: pd_op.relu_grad
// CHECK-NEXT: pd_op.fused_gemm_epilogue_grad(%0, %1, none,
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [4, 5], dtype = float32) : tensor<4x5xf32>
  %1 = pd_op.data(name = "w", shape = [5, 3], dtype = float32) : tensor<5x3xf32>
  %2 = pd_op.data(name = "b", shape = [3], dtype = float32) : tensor<3xf32>
  %3 = pd_op.matmul(%0, %1) : tensor<4x3xf32>
  %4 = pd_op.add(%3, %2) : tensor<4x3xf32>
  %5 = pd_op.relu(%4) : tensor<4x3xf32>
  %6 = pd_op.data(name = "out_grad", shape = [4, 3], dtype = float32) : tensor<4x3xf32>
  %7 = pd_op.relu_grad(%5, %6) : tensor<4x3xf32>
  %8, %9 = pd_op.add_grad(%3, %2, %7) : tensor<4x3xf32>, tensor<3xf32>
  %10, %11 = pd_op.matmul_grad(%0, %1, %8) : tensor<4x5xf32>, tensor<5x3xf32>
  pd_op.fetch(%5, name = "out0")
  pd_op.fetch(%10, name = "out1", col = 1)
  pd_op.fetch(%11, name = "out2", col = 2)
  pd_op.fetch(%9, name = "out3", col = 3)
  func.return
}

// -----

// A column is no bias.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.fused
// CHECK: pd_op.matmul
// CHECK-NOT: pd_op.fused
// CHECK: func.return
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [3, 5], dtype = float32) : tensor<3x5xf32>
  %1 = pd_op.data(name = "w", shape = [5, 3], dtype = float32) : tensor<5x3xf32>
  %2 = pd_op.matmul(%0, %1) : tensor<3x3xf32>
  %3 = pd_op.data(name = "b", shape = [3, 1], dtype = float32) : tensor<3x1xf32>
  %4 = pd_op.add(%2, %3) : tensor<3x3xf32>
  pd_op.fetch(%4, name = "out0")
  func.return
}

// -----

// The product is fetched.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.fused
// CHECK: pd_op.matmul
// CHECK-NOT: pd_op.fused
// CHECK: func.return
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [4, 5], dtype = float32) : tensor<4x5xf32>
  %1 = pd_op.data(name = "w", shape = [5, 3], dtype = float32) : tensor<5x3xf32>
  %2 = pd_op.data(name = "b", shape = [3], dtype = float32) : tensor<3xf32>
  %3 = pd_op.matmul(%0, %1) : tensor<4x3xf32>
  %4 = pd_op.add(%3, %2) : tensor<4x3xf32>
  pd_op.fetch(%4, name = "out0")
  pd_op.fetch(%3, name = "out1", col = 1)
  func.return
}
