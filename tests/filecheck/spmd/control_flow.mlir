// RUN: pirkit-opt %s --split-input-file -p spmd-propagate,spmd-lower | filecheck %s

// All ranks take one branch, and both branches yield one placement. A copy made in a branch stays there.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 6], dtype = float32) : tensor<8x6xf32>
    %x = dist.shard_tensor(%0, placement = [a, _]) : tensor<8x6xf32>
    %limit = pd_op.full(shape = [], value = 100.0) : tensor<f32>
    %sum = pd_op.sum(%x) : tensor<f32>
    %small = pd_op.less_than(%sum, %limit) : tensor<i1>
    %y = pd_op.if(%small) {
      %flipped = pd_op.flip(%x, axis = [0]) : tensor<8x6xf32>
      pd_op.yield(%flipped)
    } else {
      %bent = pd_op.tanh(%x) : tensor<8x6xf32>
      pd_op.yield(%bent)
    } : tensor<8x6xf32>
    %z = pd_op.cumsum(%x, axis = 0) : tensor<8x6xf32>
    pd_op.fetch(%y, name = "y")
    pd_op.fetch(%z, name = "z", col = 1)
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK: dist.all_reduce(%{{[0-9]+}}, over = <a = 2>) : tensor<f32>
// CHECK: pd_op.if(
// CHECK-NEXT: dist.all_gather(%{{[0-9]+}}, over = <a = 2>, dim = 0) : tensor<8x6xf32>
// CHECK-NEXT: pd_op.flip(
// CHECK-NEXT: dist.slice(%{{[0-9]+}}, over = <a = 2>, dim = 0)
// CHECK-NEXT: pd_op.yield(
// CHECK-NEXT: } else {
// CHECK-NEXT: pd_op.tanh(%{{[0-9]+}}) : tensor<4x6xf32>
// CHECK: } : tensor<4x6xf32>
// CHECK: dist.all_gather(%{{[0-9]+}}, over = <a = 2>, dim = 0) : tensor<8x6xf32>
// CHECK-NEXT: pd_op.cumsum(

// -----

// A carried value stays split, and each round's condition is reduced over all ranks.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 6], dtype = float32) : tensor<8x6xf32>
    %x = dist.shard_tensor(%0, placement = [a, _]) : tensor<8x6xf32>
    %limit = pd_op.full(shape = [], value = 100.0) : tensor<f32>
    %sum = pd_op.sum(%x) : tensor<f32>
    %small = pd_op.less_than(%sum, %limit) : tensor<i1>
    %y = pd_op.while(%small, %x) {
    ^bb0(%carried: tensor<8x6xf32>):
      %grown = pd_op.exp(%carried) : tensor<8x6xf32>
      %total = pd_op.sum(%grown) : tensor<f32>
      %again = pd_op.less_than(%total, %limit) : tensor<i1>
      pd_op.yield(%again, %grown)
    } : tensor<8x6xf32>
    pd_op.fetch(%y, name = "y")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK: dist.all_reduce(%{{[0-9]+}}, over = <a = 2>) : tensor<f32>
// CHECK: pd_op.while(
// CHECK-NEXT: ^bb0(%{{.*}}: tensor<4x6xf32>):
// CHECK-NEXT: pd_op.exp(%{{.*}}) : tensor<4x6xf32>
// CHECK-NEXT: pd_op.sum(
// CHECK-NEXT: dist.all_reduce(%{{[0-9]+}}, over = <a = 2>) : tensor<f32>
// CHECK-NEXT: pd_op.less_than(
// CHECK-NEXT: pd_op.yield(
// CHECK-NEXT: } : tensor<4x6xf32>
