// RUN: pirkit-opt %s -p auto-parallel-sharding,spmd-propagate,spmd-lower --check | filecheck %s
// RUN: pirkit-opt %s -p 'auto-parallel-sharding{stage=3},spmd-propagate,spmd-lower' --check | filecheck %s --check-prefix=THREE
// RUN: pirkit-opt %s -p 'auto-parallel-sharding{axis=one}' | filecheck %s --check-prefix=IDLE

// CHECK: pd_op.parameter(name = "a", shape = [4, 4]
// CHECK: pd_op.data(name = "velocity", shape = [2, 4]
// CHECK-COUNT-2: dist.reduce_scatter({{.*}}) : tensor<2x4xf32>
// CHECK: pd_op.momentum({{.*}}) : tensor<2x4xf32>
// CHECK-COUNT-2: dist.all_gather({{.*}}) : tensor<4x4xf32>

// THREE: pd_op.parameter(name = "a", shape = [2, 4]
// THREE: dist.all_gather
// THREE-NEXT: pd_op.matmul(
// THREE: pd_op.sum_grad
// THREE-NEXT: dist.all_gather
// THREE-NEXT: pd_op.matmul_grad
// THREE: pd_op.sgd
// THREE-NOT: dist.all_gather

// IDLE: func.func
// IDLE-NOT: dist.reshard
func.func @main() attributes {mesh = #dist.mesh<dp = 2, one = 1>} {
  %x = pd_op.data(name = "x", shape = [8, 4], dtype = float32) : tensor<8x4xf32>
  %batch = dist.shard_tensor(%x, placement = [dp, _]) : tensor<8x4xf32>
  %a = pd_op.parameter(name = "a", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
  %b = pd_op.parameter(name = "b", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
  %v = pd_op.data(name = "velocity", shape = [4, 4], dtype = float32, persistable = true) : tensor<4x4xf32>
  %lr = pd_op.data(name = "lr", shape = [], dtype = float32, persistable = true) : tensor<f32>
  %h = pd_op.matmul(%batch, %a) : tensor<8x4xf32>
  %y = pd_op.matmul(%h, %b) : tensor<8x4xf32>
  %loss = pd_op.sum(%y) : tensor<f32>
  %one = pd_op.full_like(%loss, value = 1.0) : tensor<f32>
  %dy = pd_op.sum_grad(%y, %one) : tensor<8x4xf32>
  %dh, %db = pd_op.matmul_grad(%h, %b, %dy) : tensor<8x4xf32>, tensor<4x4xf32>
  %dx, %da = pd_op.matmul_grad(%batch, %a, %dh) : none, tensor<4x4xf32>
  %a1, %v1, %ma = pd_op.momentum(%a, %da, %v, %lr, mu = 0.9) : tensor<4x4xf32>, tensor<4x4xf32>, none
  %b1, %mb = pd_op.sgd(%b, %lr, %db) : tensor<4x4xf32>, none
  pd_op.write_back(%a1, name = "a")
  pd_op.write_back(%v1, name = "velocity")
  pd_op.write_back(%b1, name = "b")
  pd_op.fetch(%loss, name = "loss")
  func.return
}
