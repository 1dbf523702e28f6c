// RUN: pirkit-opt %s -p canonicalize,cse,dce --check --print-between-passes | filecheck %s

// Identities and repeats go. An update, an unread input and two separate draws stay.

// CHECK: IR after canonicalize:
// CHECK: IR after cse:
// CHECK: func.return
// CHECK: pd_op.data(name = "unread"
// CHECK-NEXT: %a = pd_op.tanh(%w)
// CHECK-NEXT: pd_op.dropout(%a, key = 1)
// CHECK-NEXT: pd_op.dropout(%a, key = 2)
// CHECK-NEXT: pd_op.add(
// CHECK-NEXT: pd_op.sgd(
// CHECK-NEXT: pd_op.write_back(
func.func @main() {
  %w = pd_op.parameter(name = "w", shape = [2, 3], dtype = float32) : tensor<2x3xf32>
  %lr = pd_op.data(name = "lr", shape = [], dtype = float32, persistable = true) : tensor<f32>
  %unread = pd_op.data(name = "unread", shape = [1], dtype = float32) : tensor<1xf32>
  %t = pd_op.transpose(%w, perm = [1, 0]) : tensor<3x2xf32>
  %back = pd_op.transpose(%t, perm = [1, 0]) : tensor<2x3xf32>
  %same = pd_op.scale(%back) : tensor<2x3xf32>
  %a = pd_op.tanh(%w) : tensor<2x3xf32>
  %b = pd_op.tanh(%same) : tensor<2x3xf32>
  %dead = pd_op.exp(%b) : tensor<2x3xf32>
  %c, %m = pd_op.dropout(%a, key = 1) : tensor<2x3xf32>, tensor<2x3xui8>
  %d, %n = pd_op.dropout(%b, key = 2) : tensor<2x3xf32>, tensor<2x3xui8>
  %g = pd_op.add(%c, %d) : tensor<2x3xf32>
  %new, %master = pd_op.sgd(%w, %lr, %g) : tensor<2x3xf32>, none
  pd_op.write_back(%new, name = "w")
  func.return
}
