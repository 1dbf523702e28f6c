// RUN: pirkit-opt %s --split-input-file --check -p fuse_resunit | filecheck %s

// The norm's scale and bias are applied by the op that adds the shortcut.
// CHECK-LABEL: func.func
// CHECK: pd_op.fused_scale_bias_relu_conv_bn(%0, %1, none, none, %4, %5, %2, %3,
// CHECK-NEXT: pd_op.fused_scale_bias_add_relu(
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 4, 4, 3], dtype = float32) : tensor<2x4x4x3xf32>
  %1 = pd_op.data(name = "w", shape = [3, 3, 3, 3], dtype = float32) : tensor<3x3x3x3xf32>
  %2 = pd_op.conv2d(%0, %1, paddings = [1, 1], data_format = "NHWC") : tensor<2x4x4x3xf32>
  %3 = pd_op.data(name = "mean", shape = [3], dtype = float32) : tensor<3xf32>
  %4 = pd_op.data(name = "variance", shape = [3], dtype = float32) : tensor<3xf32>
  %5 = pd_op.data(name = "scale", shape = [3], dtype = float32) : tensor<3xf32>
  %6 = pd_op.data(name = "bias", shape = [3], dtype = float32) : tensor<3xf32>
  %7, %8, %9, %10, %11, %12 = pd_op.batch_norm(%2, %3, %4, %5, %6, data_format = "NHWC") : tensor<2x4x4x3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<?xui8>
  %13 = pd_op.add(%7, %0) : tensor<2x4x4x3xf32>
  %14 = pd_op.relu(%13) : tensor<2x4x4x3xf32>
  pd_op.fetch(%14, name = "out0")
  func.return
}

// -----

// The norm uses its running statistics.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.fused
// CHECK: is_test = true
// CHECK-NOT: pd_op.fused
// CHECK: func.return
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 4, 4, 3], dtype = float32) : tensor<2x4x4x3xf32>
  %1 = pd_op.data(name = "w", shape = [3, 3, 3, 3], dtype = float32) : tensor<3x3x3x3xf32>
  %2 = pd_op.conv2d(%0, %1, paddings = [1, 1], data_format = "NHWC") : tensor<2x4x4x3xf32>
  %3 = pd_op.data(name = "mean", shape = [3], dtype = float32) : tensor<3xf32>
  %4 = pd_op.data(name = "variance", shape = [3], dtype = float32) : tensor<3xf32>
  %5 = pd_op.data(name = "scale", shape = [3], dtype = float32) : tensor<3xf32>
  %6 = pd_op.data(name = "bias", shape = [3], dtype = float32) : tensor<3xf32>
  %7, %8, %9, %10, %11, %12 = pd_op.batch_norm(%2, %3, %4, %5, %6, is_test = true, data_format = "NHWC") : tensor<2x4x4x3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<?xui8>
  %13 = pd_op.add(%7, %0) : tensor<2x4x4x3xf32>
  %14 = pd_op.relu(%13) : tensor<2x4x4x3xf32>
  pd_op.fetch(%14, name = "out0")
  func.return
}
