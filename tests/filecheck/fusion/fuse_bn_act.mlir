// RUN: pirkit-opt %s --split-input-file --check -p fuse_bn_act | filecheck %s

// Scale and bias come before the statistics in the fused op.
// CHECK-LABEL: func.func
// CHECK: pd_op.fused_batch_norm_act(%0, %3, %4, %1, %2,
// CHECK-SAME: "NCHW"
// CHECK: pd_op.fused_batch_norm_act_grad(
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 3, 4, 4], dtype = float32) : tensor<2x3x4x4xf32>
  %1 = pd_op.data(name = "mean", shape = [3], dtype = float32) : tensor<3xf32>
  %2 = pd_op.data(name = "variance", shape = [3], dtype = float32) : tensor<3xf32>
  %3 = pd_op.data(name = "scale", shape = [3], dtype = float32) : tensor<3xf32>
  %4 = pd_op.data(name = "bias", shape = [3], dtype = float32) : tensor<3xf32>
  %5, %6, %7, %8, %9, %10 = pd_op.batch_norm(%0, %1, %2, %3, %4) : tensor<2x3x4x4xf32>, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<?xui8>
  %11 = pd_op.relu(%5) : tensor<2x3x4x4xf32>
  %12 = pd_op.data(name = "out_grad", shape = [2, 3, 4, 4], dtype = float32) : tensor<2x3x4x4xf32>
  %13 = pd_op.relu_grad(%11, %12) : tensor<2x3x4x4xf32>
  %14, %15, %16 = pd_op.batch_norm_grad(%0, %3, %4, %6, %7, %8, %9, %10, %13) : tensor<2x3x4x4xf32>, tensor<3xf32>, tensor<3xf32>
  pd_op.fetch(%11, name = "out0")
  pd_op.fetch(%14, name = "out1", col = 1)
  func.return
}

// -----

// The fused op always uses the batch's statistics.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.fused
// CHECK: is_test = true
// CHECK-NOT: pd_op.fused
// CHECK: func.return
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 3, 4, 4], dtype = float32) : tensor<2x3x4x4xf32>
  %1 = pd_op.data(name = "mean", shape = [3], dtype = float32) : tensor<3xf32>
  %2 = pd_op.data(name = "variance", shape = [3], dtype = float32) : tensor<3xf32>
  %3 = pd_op.data(name = "scale", shape = [3], dtype = float32) : tensor<3xf32>
  %4 = pd_op.data(name = "bias", shape = [3], dtype = float32) : tensor<3xf32>
  %5, %6, %7, %8, %9, %10 = pd_op.batch_norm(%0, %1, %2, %3, %4, is_test = true) : tensor<2x3x4x4xf32>, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<?xui8>
  %11 = pd_op.relu(%5) : tensor<2x3x4x4xf32>
  pd_op.fetch(%11, name = "out0")
  func.return
}
