// RUN: pirkit-opt %s --split-input-file --check -p fuse | filecheck %s

// The block is fused whole before a smaller pattern can take a part of it.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.fused_gemm
// CHECK: pd_op.fused_feedforward(
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 3, 4], dtype = float32) : tensor<2x3x4xf32>
  %1 = pd_op.data(name = "w1", shape = [4, 6], dtype = float32) : tensor<4x6xf32>
  %2 = pd_op.data(name = "b1", shape = [6], dtype = float32) : tensor<6xf32>
  %3 = pd_op.data(name = "w2", shape = [6, 4], dtype = float32) : tensor<6x4xf32>
  %4 = pd_op.matmul(%0, %1) : tensor<2x3x6xf32>
  %5 = pd_op.add(%4, %2) : tensor<2x3x6xf32>
  %6 = pd_op.relu(%5) : tensor<2x3x6xf32>
  %7 = pd_op.matmul(%6, %3) : tensor<2x3x4xf32>
  %8 = pd_op.add(%0, %7) : tensor<2x3x4xf32>
  %9, %10, %11 = pd_op.layer_norm(%8, begin_norm_axis = 2) : tensor<2x3x4xf32>, tensor<2x3xf32>, tensor<2x3xf32>
  pd_op.fetch(%9, name = "out0")
  func.return
}

// -----

// The sum and the relu go to the product, not to an elementwise op.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.matmul
// CHECK: pd_op.fused_gemm_epilogue(%0, %1, %2, activation = "relu")
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [4, 5], dtype = float32) : tensor<4x5xf32>
  %1 = pd_op.data(name = "w", shape = [5, 3], dtype = float32) : tensor<5x3xf32>
  %2 = pd_op.data(name = "b", shape = [3], dtype = float32) : tensor<3xf32>
  %3 = pd_op.matmul(%0, %1) : tensor<4x3xf32>
  %4 = pd_op.add(%3, %2) : tensor<4x3xf32>
  %5 = pd_op.relu(%4) : tensor<4x3xf32>
  pd_op.fetch(%5, name = "out0")
  func.return
}

// -----

// Nothing matches, and no cluster is outlined.
// CHECK-LABEL: func.func
// CHECK-NOT: {{fused|cinn_op}}
// CHECK: pd_op.exp
// CHECK-NOT: {{fused|cinn_op}}
// CHECK: func.return
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
  %1 = pd_op.data(name = "w", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
  %2 = pd_op.matmul(%0, %1) : tensor<4x4xf32>
  %3 = pd_op.exp(%2) : tensor<4x4xf32>
  pd_op.fetch(%3, name = "out0")
  func.return
}
