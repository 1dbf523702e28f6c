// RUN: pirkit-opt %s --split-input-file --check -p fuse_bn_add_act | filecheck %s

// The shortcut may be either operand of the sum.
// CHECK-LABEL: func.func
// CHECK: pd_op.fused_bn_add_activation(%0, %1, %4, %5, %2, %3)
// CHECK: pd_op.fused_bn_add_activation_grad(
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 4, 4, 3], dtype = float32) : tensor<2x4x4x3xf32>
  %1 = pd_op.data(name = "z", shape = [2, 4, 4, 3], dtype = float32) : tensor<2x4x4x3xf32>
  %2 = pd_op.data(name = "mean", shape = [3], dtype = float32) : tensor<3xf32>
  %3 = pd_op.data(name = "variance", shape = [3], dtype = float32) : tensor<3xf32>
  %4 = pd_op.data(name = "scale", shape = [3], dtype = float32) : tensor<3xf32>
  %5 = pd_op.data(name = "bias", shape = [3], dtype = float32) : tensor<3xf32>
  %6, %7, %8, %9, %10, %11 = pd_op.batch_norm(%0, %2, %3, %4, %5, data_format = "NHWC") : tensor<2x4x4x3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<?xui8>
  %12 = pd_op.add(%1, %6) : tensor<2x4x4x3xf32>
  %13 = pd_op.relu(%12) : tensor<2x4x4x3xf32>
  %14 = pd_op.data(name = "out_grad", shape = [2, 4, 4, 3], dtype = float32) : tensor<2x4x4x3xf32>
  %15 = pd_op.relu_grad(%13, %14) : tensor<2x4x4x3xf32>
  %16, %17 = pd_op.add_grad(%1, %6, %15) : tensor<2x4x4x3xf32>, tensor<2x4x4x3xf32>
  %18, %19, %20 = pd_op.batch_norm_grad(%0, %4, %5, %7, %8, %9, %10, %11, %17, data_format = "NHWC") : tensor<2x4x4x3xf32>, tensor<3xf32>, tensor<3xf32>
  pd_op.fetch(%13, name = "out0")
  pd_op.fetch(%18, name = "out1", col = 1)
  pd_op.fetch(%16, name = "out2", col = 2)
  func.return
}

// -----

// A shortcut that is broadcast.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.fused
// CHECK: pd_op.batch_norm
// CHECK-NOT: pd_op.fused
// CHECK: func.return
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 4, 4, 3], dtype = float32) : tensor<2x4x4x3xf32>
  %1 = pd_op.data(name = "mean", shape = [3], dtype = float32) : tensor<3xf32>
  %2 = pd_op.data(name = "variance", shape = [3], dtype = float32) : tensor<3xf32>
  %3 = pd_op.data(name = "scale", shape = [3], dtype = float32) : tensor<3xf32>
  %4 = pd_op.data(name = "bias", shape = [3], dtype = float32) : tensor<3xf32>
  %5, %6, %7, %8, %9, %10 = pd_op.batch_norm(%0, %1, %2, %3, %4, data_format = "NHWC") : tensor<2x4x4x3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<?xui8>
  %11 = pd_op.data(name = "z", shape = [3], dtype = float32) : tensor<3xf32>
  %12 = pd_op.add(%5, %11) : tensor<2x4x4x3xf32>
  %13 = pd_op.relu(%12) : tensor<2x4x4x3xf32>
  pd_op.fetch(%13, name = "out0")
  func.return
}
