// RUN: pirkit-opt %s -p 'auto_parallel_grad_clip' | filecheck %s

// Split gradients share one scalar all-reduce. The replicated one is added after it.
// CHECK-LABEL: @pieces
// CHECK-NOT: dist.all_
// CHECK: pd_op.add_n
// CHECK-NEXT: dist.all_reduce({{.*}}<mp = 2>) : tensor<f32>
// CHECK-NEXT: pd_op.add(
// CHECK-NEXT: pd_op.sqrt
func.func @pieces() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %a = pd_op.data(name = "a", shape = [3], dtype = float32) {sharded = #dist.sharded<[6], [mp]>} : tensor<3xf32>
  %b = pd_op.data(name = "b", shape = [2], dtype = float32) {sharded = #dist.sharded<[4], [mp]>} : tensor<2xf32>
  %c = pd_op.data(name = "c", shape = [5], dtype = float32) : tensor<5xf32>
  %0 = dist.all_gather(%a, over = <mp = 2>, dim = 0) : tensor<6xf32>
  %1 = pd_op.squared_l2_norm(%0) : tensor<1xf32>
  %2 = pd_op.squared_l2_norm(%b) : tensor<1xf32>
  %3 = dist.all_reduce(%2, over = <mp = 2>) : tensor<1xf32>
  %4 = pd_op.squared_l2_norm(%c) : tensor<1xf32>
  %5 = pd_op.stack([%1, %3, %4]) : tensor<3x1xf32>
  %6 = pd_op.sum(%5) : tensor<f32>
  %7 = pd_op.sqrt(%6) : tensor<f32>
  pd_op.fetch(%7, name = "out0", col = 0)
  func.return
}

// This norm takes one scalar all-reduce already.
// CHECK-LABEL: @one_already
// CHECK: pd_op.squared_l2_norm
// CHECK-NEXT: dist.all_reduce({{.*}}) : tensor<1xf32>
// CHECK-NEXT: pd_op.sqrt
func.func @one_already() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %a = pd_op.data(name = "a", shape = [3], dtype = float32) {sharded = #dist.sharded<[6], [mp]>} : tensor<3xf32>
  %b = pd_op.data(name = "b", shape = [2], dtype = float32) {sharded = #dist.sharded<[4], [mp]>} : tensor<2xf32>
  %c = pd_op.data(name = "c", shape = [5], dtype = float32) : tensor<5xf32>
  %0 = pd_op.squared_l2_norm(%a) : tensor<1xf32>
  %1 = dist.all_reduce(%0, over = <mp = 2>) : tensor<1xf32>
  %2 = pd_op.sqrt(%1) : tensor<1xf32>
  pd_op.fetch(%2, name = "out0", col = 0)
  func.return
}
