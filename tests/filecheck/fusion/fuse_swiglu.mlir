// RUN: pirkit-opt %s --split-input-file --check -p fuse_swiglu | filecheck %s

// An idle reshape is no obstacle.
// CHECK-LABEL: func.func
// CHECK: pd_op.swiglu(%0, %1)
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "a", shape = [2, 4], dtype = float32) : tensor<2x4xf32>
  %1 = pd_op.data(name = "b", shape = [2, 4], dtype = float32) : tensor<2x4xf32>
  %2 = pd_op.silu(%0) : tensor<2x4xf32>
  %3 = pd_op.reshape(%2, shape = [2, 4]) : tensor<2x4xf32>
  %4 = pd_op.multiply(%3, %1) : tensor<2x4xf32>
  pd_op.fetch(%4, name = "out0")
  func.return
}

// -----

// The kernel does not broadcast.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.swiglu
// CHECK: func.return
func.func @main() {
  %0 = pd_op.data(name = "a", shape = [2, 4], dtype = float32) : tensor<2x4xf32>
  %1 = pd_op.data(name = "b", shape = [2, 1], dtype = float32) : tensor<2x1xf32>
  %2 = pd_op.silu(%0) : tensor<2x4xf32>
  %3 = pd_op.reshape(%2, shape = [2, 4]) : tensor<2x4xf32>
  %4 = pd_op.multiply(%3, %1) : tensor<2x4xf32>
  pd_op.fetch(%4, name = "out0")
  func.return
}
