// RUN: pirkit-opt %s --split-input-file --check -p add_norm_fuse_pass | filecheck %s

// A residual and a norm.
// CHECK-LABEL: func.func
// CHECK: pd_op.skip_layernorm
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5, 8], dtype = float32) : tensor<2x5x8xf32>
  %1 = pd_op.relu(%0) : tensor<2x5x8xf32>
  %2 = pd_op.add(%0, %1) : tensor<2x5x8xf32>
  %3 = pd_op.parameter(name = "w0", shape = [8], dtype = float32) : tensor<8xf32>
  %4 = pd_op.parameter(name = "w1", shape = [8], dtype = float32) : tensor<8xf32>
  %5, %6, %7 = pd_op.layer_norm(%2, %3, %4, begin_norm_axis = 2) : tensor<2x5x8xf32>, tensor<2x5xf32>, tensor<2x5xf32>
  pd_op.fetch(%5, name = "out0")
  func.return
}

// -----

// A norm over two dimensions.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.skip_layernorm
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5, 8], dtype = float32) : tensor<2x5x8xf32>
  %1 = pd_op.relu(%0) : tensor<2x5x8xf32>
  %2 = pd_op.add(%0, %1) : tensor<2x5x8xf32>
  %3 = pd_op.parameter(name = "w0", shape = [40], dtype = float32) : tensor<40xf32>
  %4 = pd_op.parameter(name = "w1", shape = [40], dtype = float32) : tensor<40xf32>
  %5, %6, %7 = pd_op.layer_norm(%2, %3, %4) : tensor<2x5x8xf32>, tensor<2xf32>, tensor<2xf32>
  pd_op.fetch(%5, name = "out0")
  func.return
}
