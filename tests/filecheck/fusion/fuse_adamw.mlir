// RUN: pirkit-opt %s --split-input-file --check -p fuse_adamw | filecheck %s

// Two updates with the same settings.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.adamw
// CHECK: pd_op.fused_adam([%4, %5],
// CHECK-SAME: use_adamw = true
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "rate", shape = [], dtype = float32) : tensor<f32>
  %1 = pd_op.data(name = "grad", shape = [3], dtype = float32) : tensor<3xf32>
  %2 = pd_op.multiply(%1, %1) : tensor<3xf32>
  %3 = pd_op.full(shape = [1], value = 0.5) : tensor<1xf32>
  %4 = pd_op.data(name = "p0", shape = [3], dtype = float32) : tensor<3xf32>
  %5 = pd_op.data(name = "p1", shape = [3], dtype = float32) : tensor<3xf32>
  %6, %7, %8, %9, %10, %11, %12 = pd_op.adamw(%4, %1, %0, %1, %2, none, %3, %3, with_decay = true) : tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, none, tensor<1xf32>, tensor<1xf32>, none
  %13, %14, %15, %16, %17, %18, %19 = pd_op.adamw(%5, %1, %0, %1, %2, none, %3, %3, with_decay = true) : tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, none, tensor<1xf32>, tensor<1xf32>, none
  pd_op.fetch(%6, name = "out0")
  pd_op.fetch(%13, name = "out1", col = 1)
  func.return
}

// -----

// The betas differ.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.fused
// CHECK: pd_op.adamw
// CHECK-NOT: pd_op.fused
// CHECK: pd_op.adamw
// CHECK-NOT: pd_op.fused
// CHECK: func.return
func.func @main() {
  %0 = pd_op.data(name = "rate", shape = [], dtype = float32) : tensor<f32>
  %1 = pd_op.data(name = "grad", shape = [3], dtype = float32) : tensor<3xf32>
  %2 = pd_op.multiply(%1, %1) : tensor<3xf32>
  %3 = pd_op.full(shape = [1], value = 0.5) : tensor<1xf32>
  %4 = pd_op.data(name = "p0", shape = [3], dtype = float32) : tensor<3xf32>
  %5 = pd_op.data(name = "p1", shape = [3], dtype = float32) : tensor<3xf32>
  %6, %7, %8, %9, %10, %11, %12 = pd_op.adamw(%4, %1, %0, %1, %2, none, %3, %3, with_decay = true) : tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, none, tensor<1xf32>, tensor<1xf32>, none
  %13, %14, %15, %16, %17, %18, %19 = pd_op.adamw(%5, %1, %0, %1, %2, none, %3, %3, beta1 = 0.5, with_decay = true) : tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, none, tensor<1xf32>, tensor<1xf32>, none
  pd_op.fetch(%6, name = "out0")
  pd_op.fetch(%13, name = "out1", col = 1)
  func.return
}
