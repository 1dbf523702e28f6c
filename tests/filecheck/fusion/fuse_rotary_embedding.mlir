// RUN: pirkit-opt %s --split-input-file --check -p fuse_rotary_embedding | filecheck %s

// The heads share the tables.
// CHECK-LABEL: func.func
// CHECK: pd_op.fused_rotary_position_embedding(%0, none, none, %1, %2, use_neox_rotary_style = false)
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 3, 2, 4], dtype = float32) : tensor<2x3x2x4xf32>
  %1 = pd_op.data(name = "sin", shape = [1, 3, 1, 4], dtype = float32) : tensor<1x3x1x4xf32>
  %2 = pd_op.data(name = "cos", shape = [1, 3, 1, 4], dtype = float32) : tensor<1x3x1x4xf32>
  %3, %4 = pd_op.split_with_num(%0, num = 2, axis = 3) : [tensor<2x3x2x2xf32>, tensor<2x3x2x2xf32>]
  %5 = pd_op.multiply(%0, %2) : tensor<2x3x2x4xf32>
  %6 = pd_op.scale(%4, scale = -1.0) : tensor<2x3x2x2xf32>
  %7 = pd_op.concat([%6, %3], axis = 3) : tensor<2x3x2x4xf32>
  %8 = pd_op.multiply(%7, %1) : tensor<2x3x2x4xf32>
  %9 = pd_op.add(%5, %8) : tensor<2x3x2x4xf32>
  pd_op.fetch(%9, name = "out0")
  func.return
}

// -----

// Each head has tables of its own.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.fused
// CHECK: func.return
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 3, 2, 4], dtype = float32) : tensor<2x3x2x4xf32>
  %1 = pd_op.data(name = "sin", shape = [1, 3, 2, 4], dtype = float32) : tensor<1x3x2x4xf32>
  %2 = pd_op.data(name = "cos", shape = [1, 3, 2, 4], dtype = float32) : tensor<1x3x2x4xf32>
  %3, %4 = pd_op.split_with_num(%0, num = 2, axis = 3) : [tensor<2x3x2x2xf32>, tensor<2x3x2x2xf32>]
  %5 = pd_op.multiply(%0, %2) : tensor<2x3x2x4xf32>
  %6 = pd_op.scale(%4, scale = -1.0) : tensor<2x3x2x2xf32>
  %7 = pd_op.concat([%6, %3], axis = 3) : tensor<2x3x2x4xf32>
  %8 = pd_op.multiply(%7, %1) : tensor<2x3x2x4xf32>
  %9 = pd_op.add(%5, %8) : tensor<2x3x2x4xf32>
  pd_op.fetch(%9, name = "out0")
  func.return
}
