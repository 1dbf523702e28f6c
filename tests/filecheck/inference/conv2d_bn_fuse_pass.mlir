// RUN: pirkit-opt %s --split-input-file --check -p conv2d_bn_fuse_pass | filecheck %s

// The norm leaves a bias.
// CHECK-LABEL: func.func
// CHECK: pd_op.conv2d
// CHECK-NEXT: pd_op.add
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 4, 4, 4], dtype = float32) : tensor<2x4x4x4xf32>
  %1 = pd_op.parameter(name = "w0", shape = [4, 4, 3, 3], dtype = float32) : tensor<4x4x3x3xf32>
  %2 = pd_op.conv2d(%0, %1, paddings = [1, 1]) : tensor<2x4x4x4xf32>
  %3 = pd_op.parameter(name = "w1", shape = [4], dtype = float32) : tensor<4xf32>
  %4 = pd_op.parameter(name = "w2", shape = [4], dtype = float32) : tensor<4xf32>
  %5 = pd_op.parameter(name = "w3", shape = [4], dtype = float32) : tensor<4xf32>
  %6 = pd_op.parameter(name = "w4", shape = [4], dtype = float32) : tensor<4xf32>
  %7, %8, %9, %10, %11, %12 = pd_op.batch_norm(%2, %3, %4, %5, %6, is_test = true, epsilon = 0.1) : tensor<2x4x4x4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<?xui8>
  pd_op.fetch(%7, name = "out0")
  func.return
}

// -----

// A norm along another axis stays.
// CHECK-LABEL: func.func
// CHECK: pd_op.batch_norm
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 4, 4, 4], dtype = float32) : tensor<2x4x4x4xf32>
  %1 = pd_op.parameter(name = "w0", shape = [4, 4, 3, 3], dtype = float32) : tensor<4x4x3x3xf32>
  %2 = pd_op.conv2d(%0, %1, paddings = [1, 1]) : tensor<2x4x4x4xf32>
  %3 = pd_op.parameter(name = "w1", shape = [4], dtype = float32) : tensor<4xf32>
  %4 = pd_op.parameter(name = "w2", shape = [4], dtype = float32) : tensor<4xf32>
  %5 = pd_op.parameter(name = "w3", shape = [4], dtype = float32) : tensor<4xf32>
  %6 = pd_op.parameter(name = "w4", shape = [4], dtype = float32) : tensor<4xf32>
  %7, %8, %9, %10, %11, %12 = pd_op.batch_norm(%2, %3, %4, %5, %6, is_test = true, epsilon = 0.1, data_format = "NHWC") : tensor<2x4x4x4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<?xui8>
  pd_op.fetch(%7, name = "out0")
  func.return
}
