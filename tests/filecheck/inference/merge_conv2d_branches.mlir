// RUN: pirkit-opt %s --split-input-file --check -p merge_conv2d_branches | filecheck %s

// A 1x1 window lies within a 3x3 one.
// CHECK-LABEL: func.func
// CHECK: pd_op.conv2d
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 4, 4, 4], dtype = float32) : tensor<2x4x4x4xf32>
  %1 = pd_op.parameter(name = "w0", shape = [4, 4, 3, 3], dtype = float32) : tensor<4x4x3x3xf32>
  %2 = pd_op.conv2d(%0, %1, paddings = [1, 1]) : tensor<2x4x4x4xf32>
  %3 = pd_op.parameter(name = "w1", shape = [4, 4, 1, 1], dtype = float32) : tensor<4x4x1x1xf32>
  %4 = pd_op.conv2d(%0, %3) : tensor<2x4x4x4xf32>
  %5 = pd_op.add(%2, %4) : tensor<2x4x4x4xf32>
  pd_op.fetch(%5, name = "out0")
  func.return
}

// -----

// Not within a dilated one.
// CHECK-LABEL: func.func
// CHECK: pd_op.conv2d
// CHECK: pd_op.conv2d
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 4, 4, 4], dtype = float32) : tensor<2x4x4x4xf32>
  %1 = pd_op.parameter(name = "w0", shape = [4, 4, 3, 3], dtype = float32) : tensor<4x4x3x3xf32>
  %2 = pd_op.conv2d(%0, %1, paddings = [2, 2], dilations = [2, 2]) : tensor<2x4x4x4xf32>
  %3 = pd_op.parameter(name = "w1", shape = [4, 4, 1, 1], dtype = float32) : tensor<4x4x1x1xf32>
  %4 = pd_op.conv2d(%0, %3) : tensor<2x4x4x4xf32>
  %5 = pd_op.add(%2, %4) : tensor<2x4x4x4xf32>
  pd_op.fetch(%5, name = "out0")
  func.return
}
