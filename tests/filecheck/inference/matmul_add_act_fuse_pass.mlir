// RUN: pirkit-opt %s --split-input-file --check -p matmul_add_act_fuse_pass | filecheck %s

// A linear layer and its relu.
// CHECK-LABEL: func.func
// CHECK: pd_op.fc({{.*}}in_num_col_dims = 2, activation_type = "relu")
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5, 8], dtype = float32) : tensor<2x5x8xf32>
  %1 = pd_op.parameter(name = "w0", shape = [8, 8], dtype = float32) : tensor<8x8xf32>
  %2 = pd_op.matmul(%0, %1) : tensor<2x5x8xf32>
  %3 = pd_op.parameter(name = "w1", shape = [8], dtype = float32) : tensor<8xf32>
  %4 = pd_op.add(%2, %3) : tensor<2x5x8xf32>
  %5 = pd_op.relu(%4) : tensor<2x5x8xf32>
  pd_op.fetch(%5, name = "out0")
  func.return
}

// -----

// A column is no bias.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.fc
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5, 8], dtype = float32) : tensor<2x5x8xf32>
  %1 = pd_op.parameter(name = "w0", shape = [8, 3], dtype = float32) : tensor<8x3xf32>
  %2 = pd_op.matmul(%0, %1) : tensor<2x5x3xf32>
  %3 = pd_op.parameter(name = "w1", shape = [5, 1], dtype = float32) : tensor<5x1xf32>
  %4 = pd_op.add(%2, %3) : tensor<2x5x3xf32>
  pd_op.fetch(%4, name = "out0")
  func.return
}
