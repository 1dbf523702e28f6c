// RUN: pirkit-opt %s --split-input-file --check -p conv2d_add_fuse_pass | filecheck %s

// With no activation.
// CHECK-LABEL: func.func
// CHECK: pd_op.fused_conv2d_add_act({{.*}}activation = "identity")
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 4, 4, 4], dtype = float32) : tensor<2x4x4x4xf32>
  %1 = pd_op.parameter(name = "w0", shape = [4, 4, 3, 3], dtype = float32) : tensor<4x4x3x3xf32>
  %2 = pd_op.conv2d(%0, %1, paddings = [1, 1]) : tensor<2x4x4x4xf32>
  %3 = pd_op.parameter(name = "w1", shape = [1, 4, 1, 1], dtype = float32) : tensor<1x4x1x1xf32>
  %4 = pd_op.add(%2, %3) : tensor<2x4x4x4xf32>
  pd_op.fetch(%4, name = "out0")
  func.return
}

// -----

// An image is no bias.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.fused
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 4, 4, 4], dtype = float32) : tensor<2x4x4x4xf32>
  %1 = pd_op.parameter(name = "w0", shape = [4, 4, 3, 3], dtype = float32) : tensor<4x4x3x3xf32>
  %2 = pd_op.conv2d(%0, %1, paddings = [1, 1]) : tensor<2x4x4x4xf32>
  %3 = pd_op.add(%2, %0) : tensor<2x4x4x4xf32>
  pd_op.fetch(%3, name = "out0")
  func.return
}
