// RUN: pirkit-opt %s --split-input-file --check -p unfuse | filecheck %s

// A fused op becomes its body.
// CHECK-LABEL: func.func
// CHECK: pd_op.matmul(%0, %1)
// CHECK-NEXT: pd_op.add
// CHECK-NEXT: pd_op.relu
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [4, 5], dtype = float32) : tensor<4x5xf32>
  %1 = pd_op.data(name = "w", shape = [5, 3], dtype = float32) : tensor<5x3xf32>
  %2 = pd_op.data(name = "b", shape = [3], dtype = float32) : tensor<3xf32>
  %3, %4 = pd_op.fused_gemm_epilogue(%0, %1, %2, activation = "relu") : tensor<4x3xf32>, tensor<4x3xf32>
  pd_op.fetch(%3, name = "out0")
  func.return
}

// -----

// Groups are inlined.
// CHECK-LABEL: func.func
// CHECK-NOT: cinn_op
// CHECK: pd_op.tanh
// CHECK-NEXT: pd_op.exp
// CHECK-NEXT: pd_op.matmul
// CHECK-NEXT: pd_op.add
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
  %1 = pd_op.data(name = "w", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
  %2 = cinn_op.group() {
    %3 = pd_op.tanh(%0) : tensor<4x4xf32>
    %4 = pd_op.exp(%3) : tensor<4x4xf32>
    pd_op.yield(%4)
  } : tensor<4x4xf32>
  %5 = pd_op.matmul(%2, %1) : tensor<4x4xf32>
  %6 = cinn_op.group() {
    %7 = pd_op.add(%2, %5) : tensor<4x4xf32>
    pd_op.yield(%7)
  } : tensor<4x4xf32>
  pd_op.fetch(%6, name = "out0")
  func.return
}

// -----

// An ordinary op stays whole.
// CHECK-LABEL: func.func
// CHECK: pd_op.data
// CHECK-NEXT: pd_op.layer_norm
// CHECK-NEXT: pd_op.softmax
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
  %1, %2, %3 = pd_op.layer_norm(%0) : tensor<4x4xf32>, tensor<4xf32>, tensor<4xf32>
  %4 = pd_op.softmax(%1) : tensor<4x4xf32>
  pd_op.fetch(%4, name = "out0")
  func.return
}
