// RUN: pirkit-opt %s --split-input-file --check -p 'build_cinn{deny_ops=relu}' | filecheck %s

// One group for the sum and the exp would both feed and read the product.
// CHECK-LABEL: func.func
// CHECK: cinn_op.group
// CHECK-NEXT: pd_op.tanh
// CHECK-NEXT: pd_op.exp
// CHECK-NEXT: pd_op.yield
// CHECK: pd_op.matmul
// CHECK-NEXT: cinn_op.group
// CHECK-NEXT: pd_op.add
// CHECK-NEXT: pd_op.yield
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
  %1 = pd_op.data(name = "w", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
  %2 = pd_op.tanh(%0) : tensor<4x4xf32>
  %3 = pd_op.exp(%2) : tensor<4x4xf32>
  %4 = pd_op.matmul(%3, %1) : tensor<4x4xf32>
  %5 = pd_op.add(%3, %4) : tensor<4x4xf32>
  pd_op.fetch(%5, name = "out0")
  func.return
}

// -----

// A library call and a denied op stay outside.
// CHECK-LABEL: func.func
// CHECK-NOT: cinn_op.group
// CHECK: pd_op.matmul
// CHECK-NOT: cinn_op.group
// CHECK: pd_op.relu
// CHECK-NOT: cinn_op.group
// CHECK: func.return
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
  %1 = pd_op.data(name = "w", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
  %2 = pd_op.matmul(%0, %1) : tensor<4x4xf32>
  %3 = pd_op.relu(%2) : tensor<4x4xf32>
  pd_op.fetch(%3, name = "out0")
  func.return
}
