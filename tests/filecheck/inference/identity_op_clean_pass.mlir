// RUN: pirkit-opt %s --split-input-file --check -p identity_op_clean_pass | filecheck %s

// Idle ops go.
// CHECK-LABEL: func.func
// CHECK: pd_op.relu
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5, 8], dtype = float32) : tensor<2x5x8xf32>
  %1 = pd_op.relu(%0) : tensor<2x5x8xf32>
  %2 = pd_op.assign(%1) : tensor<2x5x8xf32>
  %3 = pd_op.scale(%2) : tensor<2x5x8xf32>
  %4, %5 = pd_op.dropout(%3, is_test = true, mode = "upscale_in_train") : tensor<2x5x8xf32>, tensor<2x5x8xui8>
  pd_op.fetch(%4, name = "out0")
  func.return
}

// -----

// A dropout that drops stays.
// CHECK-LABEL: func.func
// CHECK: pd_op.dropout
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5, 8], dtype = float32) : tensor<2x5x8xf32>
  %1, %2 = pd_op.dropout(%0) : tensor<2x5x8xf32>, tensor<2x5x8xui8>
  pd_op.fetch(%1, name = "out0")
  func.return
}
