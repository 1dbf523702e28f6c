// RUN: pirkit-opt %s --split-input-file --check -p shorten_cpu_biases | filecheck %s

// A batch of any size.
// CHECK-LABEL: func.func
// CHECK: %[[BIAS:.*]] = pd_op.data(name = "bias@FOLDED{{.*}}", shape = [4, 1, 1]
// CHECK: pd_op.add(%{{.*}}, %[[BIAS]])
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [-1, 4, 3, 3], dtype = float32) : tensor<?x4x3x3xf32>
  %1 = pd_op.parameter(name = "bias", shape = [1, 4, 1, 1], dtype = float32) : tensor<1x4x1x1xf32>
  %2 = pd_op.add(%0, %1) : tensor<?x4x3x3xf32>
  pd_op.fetch(%2, name = "out0")
  func.return
}

// -----

// With one image, the kernel takes its fast loop anyway.
// CHECK-LABEL: func.func
// CHECK-NOT: tensor<4x1x1xf32>
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [1, 4, 3, 3], dtype = float32) : tensor<1x4x3x3xf32>
  %1 = pd_op.parameter(name = "bias", shape = [1, 4, 1, 1], dtype = float32) : tensor<1x4x1x1xf32>
  %2 = pd_op.add(%0, %1) : tensor<1x4x3x3xf32>
  pd_op.fetch(%2, name = "out0")
  func.return
}
