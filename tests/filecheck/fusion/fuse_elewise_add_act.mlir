// RUN: pirkit-opt %s --split-input-file --check -p fuse_elewise_add_act | filecheck %s

// A sum and its relu, forward and backward.
// CHECK-LABEL: func.func
// CHECK: pd_op.fused_elemwise_add_activation(%0, %1, functor_list = ["relu", "elementwise_add"]
// CHECK: pd_op.fused_elemwise_add_activation_grad(%0, %1,
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [4, 3], dtype = float32) : tensor<4x3xf32>
  %1 = pd_op.data(name = "y", shape = [3], dtype = float32) : tensor<3xf32>
  %2 = pd_op.add(%0, %1) : tensor<4x3xf32>
  %3 = pd_op.relu(%2) : tensor<4x3xf32>
  %4 = pd_op.data(name = "out_grad", shape = [4, 3], dtype = float32) : tensor<4x3xf32>
  %5 = pd_op.relu_grad(%3, %4) : tensor<4x3xf32>
  %6, %7 = pd_op.add_grad(%0, %1, %5) : tensor<4x3xf32>, tensor<3xf32>
  pd_op.fetch(%3, name = "out0")
  pd_op.fetch(%6, name = "out1", col = 1)
  pd_op.fetch(%7, name = "out2", col = 2)
  func.return
}

// -----

// The activation may come first, on either side.
// CHECK-LABEL: func.func
// CHECK: pd_op.fused_elemwise_add_activation(%{{.*}}, %0, functor_list = ["elementwise_add", "tanh"]
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [4, 3], dtype = float32) : tensor<4x3xf32>
  %1 = pd_op.tanh(%0) : tensor<4x3xf32>
  %2 = pd_op.data(name = "y", shape = [4, 3], dtype = float32) : tensor<4x3xf32>
  %3 = pd_op.add(%1, %2) : tensor<4x3xf32>
  pd_op.fetch(%3, name = "out0")
  func.return
}

// -----

// The fused op has no place for a scale's bias.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.fused
// CHECK: bias = 10.0
// CHECK-NOT: pd_op.fused
// CHECK: func.return
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [4, 3], dtype = float32) : tensor<4x3xf32>
  %1 = pd_op.data(name = "y", shape = [4, 3], dtype = float32) : tensor<4x3xf32>
  %2 = pd_op.scale(%1, scale = 2.0, bias = 10.0) : tensor<4x3xf32>
  %3 = pd_op.add(%0, %2) : tensor<4x3xf32>
  pd_op.fetch(%3, name = "out0")
  func.return
}
