// RUN: pirkit-opt %s -p cse,canonicalize | pirkit-opt --print-op-generic | pirkit-opt | filecheck %s
// A derivation survives passes and both forms of the text, and its names are its own.
// CHECK:      %[[W:.*]] = pd_op.data(name = "w@FOLDED", shape = [2], dtype = float32, persistable = true, derivation = {
// CHECK-NEXT:   %0 = pd_op.parameter(name = "w", shape = [2], dtype = float32) : tensor<2xf32>
// CHECK-NEXT:   %1 = pd_op.sqrt(%0) : tensor<2xf32>
// CHECK-NEXT:   func.return %1 : tensor<2xf32>
// CHECK-NEXT: }) : tensor<2xf32>
// CHECK-NEXT: pd_op.fetch(%[[W]], name = "y")
func.func @main() {
  %0 = pd_op.data(name = "w@FOLDED", shape = [2], dtype = float32, persistable = true, derivation = {
    %0 = pd_op.parameter(name = "w", shape = [2], dtype = float32) : tensor<2xf32>
    %1 = pd_op.sqrt(%0) : tensor<2xf32>
    func.return %1 : tensor<2xf32>
  }) : tensor<2xf32>
  pd_op.fetch(%0, name = "y")
  func.return
}
