// RUN: pirkit-opt %s --split-input-file --check -p fuse_relu_depthwise_conv | filecheck %s

// The convolution and its gradient read the relu's operand.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.relu
// CHECK: pd_op.depthwise_conv2d(%0, %1,
// CHECK-SAME: fuse_relu_before_depthwise_conv = true
// CHECK: pd_op.depthwise_conv2d_grad(%0, %1,
// CHECK-SAME: fuse_relu_before_depthwise_conv = true
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 3, 5, 5], dtype = float32) : tensor<2x3x5x5xf32>
  %1 = pd_op.data(name = "w", shape = [3, 1, 3, 3], dtype = float32) : tensor<3x1x3x3xf32>
  %2 = pd_op.relu(%0) : tensor<2x3x5x5xf32>
  %3 = pd_op.depthwise_conv2d(%2, %1, groups = 3) : tensor<2x3x3x3xf32>
  %4 = pd_op.data(name = "out_grad", shape = [2, 3, 3, 3], dtype = float32) : tensor<2x3x3x3xf32>
  %5, %6 = pd_op.depthwise_conv2d_grad(%2, %1, %4, groups = 3) : tensor<2x3x5x5xf32>, tensor<3x1x3x3xf32>
  %7 = pd_op.relu_grad(%2, %5) : tensor<2x3x5x5xf32>
  pd_op.fetch(%3, name = "out0")
  pd_op.fetch(%7, name = "out1", col = 1)
  pd_op.fetch(%6, name = "out2", col = 2)
  func.return
}

// -----

// The relu's result is fetched.
// CHECK-LABEL: func.func
// CHECK-NOT: fuse_relu
// CHECK: pd_op.relu
// CHECK-NOT: fuse_relu
// CHECK: func.return
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 3, 5, 5], dtype = float32) : tensor<2x3x5x5xf32>
  %1 = pd_op.data(name = "w", shape = [3, 1, 3, 3], dtype = float32) : tensor<3x1x3x3xf32>
  %2 = pd_op.relu(%0) : tensor<2x3x5x5xf32>
  %3 = pd_op.depthwise_conv2d(%2, %1, groups = 3) : tensor<2x3x3x3xf32>
  pd_op.fetch(%3, name = "out0")
  pd_op.fetch(%2, name = "out1", col = 1)
  func.return
}
