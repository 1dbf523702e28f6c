// RUN: pirkit-opt %s --check -p 'regather_activations{min_bytes=0}' | filecheck %s
// RUN: pirkit-opt %s -p regather_activations | filecheck %s --check-prefix SMALL

// The product's gradient reads a second gather, which waits for the incoming gradient. A weight is left alone.
// CHECK: %[[SHARD:.*]] = pd_op.tanh
// CHECK: %[[INCOMING:.*]] = pd_op.sum_grad
// CHECK-NEXT: %[[LATE:.*]] = pd_op.depend(%[[SHARD]], [%[[INCOMING]]])
// CHECK-NEXT: %[[AGAIN:.*]] = dist.all_gather(%[[LATE]]
// CHECK-NEXT: pd_op.matmul_grad(%[[AGAIN]]

// SMALL-NOT: depend
// SMALL: func.return
func.func @main() attributes {mesh = #dist.mesh<mp = 2>, local} {
  %x = pd_op.data(name = "x", shape = [2, 6], dtype = float32) {sharded = #dist.sharded<[4, 6], [mp, _]>} : tensor<2x6xf32>
  %part = pd_op.parameter(name = "w", shape = [3, 3], dtype = float32) {sharded = #dist.sharded<[6, 3], [mp, _]>} : tensor<3x3xf32>
  %w = dist.all_gather(%part, over = <mp = 2>, dim = 0) : tensor<6x3xf32>
  %0 = pd_op.tanh(%x) : tensor<2x6xf32>
  %1 = dist.all_gather(%0, over = <mp = 2>, dim = 0) : tensor<4x6xf32>
  %2 = pd_op.matmul(%1, %w) : tensor<4x3xf32>
  %loss = pd_op.sum(%2) : tensor<f32>
  %one = pd_op.full_like(%loss, value = 1.0) : tensor<f32>
  %3 = pd_op.sum_grad(%2, %one) : tensor<4x3xf32>
  %4, %5 = pd_op.matmul_grad(%1, %w, %3) : tensor<4x6xf32>, tensor<6x3xf32>
  pd_op.fetch(%loss, name = "loss", col = 0)
  pd_op.fetch(%4, name = "x_grad", col = 1)
  pd_op.fetch(%5, name = "w_grad", col = 2)
  func.return
}
