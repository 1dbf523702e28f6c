// RUN: pirkit-opt %s --split-input-file --check -p fused_feedforward | filecheck %s

// A post-norm block whose second layer has no bias, forward and backward.
// CHECK-LABEL: func.func
// CHECK: pd_op.fused_feedforward(%0, none, none, %1, %2, %3,
// CHECK-SAME: act_method = "relu"
// CHECK: pd_op.fused_feedforward_grad(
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
  %12 = pd_op.data(name = "out_grad", shape = [2, 3, 4], dtype = float32) : tensor<2x3x4xf32>
  %13, %14, %15 = pd_op.layer_norm_grad(%8, none, none, %10, %11, %12, begin_norm_axis = 2) : tensor<2x3x4xf32>, none, none
  %16, %17 = pd_op.add_grad(%0, %7, %13) : tensor<2x3x4xf32>, tensor<2x3x4xf32>
  %18, %19 = pd_op.matmul_grad(%6, %3, %17) : tensor<2x3x6xf32>, tensor<6x4xf32>
  %20 = pd_op.relu_grad(%6, %18) : tensor<2x3x6xf32>
  %21, %22 = pd_op.add_grad(%4, %2, %20) : tensor<2x3x6xf32>, tensor<6xf32>
  %23, %24 = pd_op.matmul_grad(%0, %1, %21) : tensor<2x3x4xf32>, tensor<4x6xf32>
  %25 = pd_op.add_n([%16, %23]) : tensor<2x3x4xf32>
  pd_op.fetch(%9, name = "out0")
  pd_op.fetch(%25, name = "out1", col = 1)
  pd_op.fetch(%24, name = "out2", col = 2)
  pd_op.fetch(%22, name = "out3", col = 3)
  pd_op.fetch(%19, name = "out4", col = 4)
  func.return
}

// -----

// The norm spans two dimensions.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.fused
// CHECK: pd_op.layer_norm
// CHECK-NOT: pd_op.fused
// CHECK: func.return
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
  %9, %10, %11 = pd_op.layer_norm(%8) : tensor<2x3x4xf32>, tensor<2xf32>, tensor<2xf32>
  pd_op.fetch(%9, name = "out0")
  func.return
}
