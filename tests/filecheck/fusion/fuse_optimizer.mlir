// RUN: pirkit-opt %s --split-input-file --check -p fuse_optimizer | filecheck %s

// Adam.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.adam
// CHECK: pd_op.merged_adam([%4, %5],
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "rate", shape = [], dtype = float32) : tensor<f32>
  %1 = pd_op.data(name = "grad", shape = [3], dtype = float32) : tensor<3xf32>
  %2 = pd_op.multiply(%1, %1) : tensor<3xf32>
  %3 = pd_op.full(shape = [1], value = 0.5) : tensor<1xf32>
  %4 = pd_op.data(name = "p0", shape = [3], dtype = float32) : tensor<3xf32>
  %5 = pd_op.data(name = "p1", shape = [3], dtype = float32) : tensor<3xf32>
  %6, %7, %8, %9, %10, %11, %12 = pd_op.adam(%4, %1, %0, %1, %2, none, %3, %3) : tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, none, tensor<1xf32>, tensor<1xf32>, none
  %13, %14, %15, %16, %17, %18, %19 = pd_op.adam(%5, %1, %0, %1, %2, none, %3, %3) : tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, none, tensor<1xf32>, tensor<1xf32>, none
  pd_op.fetch(%6, name = "out0")
  pd_op.fetch(%13, name = "out1", col = 1)
  func.return
}

// -----

// Momentum.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.momentum
// CHECK: pd_op.merged_momentum([%3, %4],
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "rate", shape = [], dtype = float32) : tensor<f32>
  %1 = pd_op.data(name = "grad", shape = [3], dtype = float32) : tensor<3xf32>
  %2 = pd_op.data(name = "velocity", shape = [3], dtype = float32) : tensor<3xf32>
  %3 = pd_op.data(name = "p0", shape = [3], dtype = float32) : tensor<3xf32>
  %4 = pd_op.data(name = "p1", shape = [3], dtype = float32) : tensor<3xf32>
  %5, %6, %7 = pd_op.momentum(%3, %1, %2, %0, mu = 0.9) : tensor<3xf32>, tensor<3xf32>, none
  %8, %9, %10 = pd_op.momentum(%4, %1, %2, %0, mu = 0.9) : tensor<3xf32>, tensor<3xf32>, none
  pd_op.fetch(%5, name = "out0")
  pd_op.fetch(%8, name = "out1", col = 1)
  func.return
}

// -----

// One sgd runs over flat copies.
// CHECK-LABEL: func.func
// CHECK: pd_op.coalesce_tensor
// CHECK: pd_op.sgd
// CHECK-NEXT: pd_op.split
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "rate", shape = [], dtype = float32) : tensor<f32>
  %1 = pd_op.data(name = "grad", shape = [3], dtype = float32) : tensor<3xf32>
  %2 = pd_op.data(name = "p0", shape = [3], dtype = float32) : tensor<3xf32>
  %3 = pd_op.data(name = "p1", shape = [3], dtype = float32) : tensor<3xf32>
  %4, %5 = pd_op.sgd(%2, %0, %1) : tensor<3xf32>, none
  %6, %7 = pd_op.sgd(%3, %0, %1) : tensor<3xf32>, none
  pd_op.fetch(%4, name = "out0")
  pd_op.fetch(%6, name = "out1", col = 1)
  func.return
}

// -----

// The second update reads the first.
// CHECK-LABEL: func.func
// CHECK-NOT: coalesce_tensor
// CHECK: pd_op.sgd
// CHECK-NOT: coalesce_tensor
// CHECK: pd_op.sgd
// CHECK-NOT: coalesce_tensor
// CHECK: func.return
func.func @main() {
  %0 = pd_op.data(name = "rate", shape = [], dtype = float32) : tensor<f32>
  %1 = pd_op.data(name = "grad", shape = [3], dtype = float32) : tensor<3xf32>
  %2 = pd_op.data(name = "p0", shape = [3], dtype = float32) : tensor<3xf32>
  %3, %4 = pd_op.sgd(%2, %0, %1) : tensor<3xf32>, none
  %5, %6 = pd_op.sgd(%3, %0, %1) : tensor<3xf32>, none
  pd_op.fetch(%5, name = "out0")
  func.return
}
