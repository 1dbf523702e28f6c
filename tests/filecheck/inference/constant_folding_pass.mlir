// RUN: pirkit-opt %s --split-input-file --check -p constant_folding_pass | filecheck %s

// What follows from weights alone becomes state.
// CHECK-LABEL: func.func
// CHECK: derivation = {
// CHECK: pd_op.exp
// CHECK: })
// CHECK-NOT: pd_op.exp
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5, 8], dtype = float32) : tensor<2x5x8xf32>
  %1 = pd_op.parameter(name = "w0", shape = [8], dtype = float32) : tensor<8xf32>
  %2 = pd_op.exp(%1) : tensor<8xf32>
  %3 = pd_op.add(%0, %2) : tensor<2x5x8xf32>
  pd_op.fetch(%3, name = "out0")
  func.return
}

// -----

// Random numbers are no constant.
// CHECK-LABEL: func.func
// CHECK-NOT: derivation
// CHECK: pd_op.exp
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5, 8], dtype = float32) : tensor<2x5x8xf32>
  %1 = pd_op.uniform(shape = [8]) : tensor<8xf32>
  %2 = pd_op.exp(%1) : tensor<8xf32>
  %3 = pd_op.add(%0, %2) : tensor<2x5x8xf32>
  pd_op.fetch(%3, name = "out0")
  func.return
}
