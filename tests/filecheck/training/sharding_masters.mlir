// RUN: pirkit-opt %s -p 'auto-parallel-fp16{dtype="bfloat16"},auto-parallel-sharding,spmd-propagate,spmd-lower' | filecheck %s
// RUN: pirkit-opt %s -p 'auto-parallel-sharding,auto-parallel-fp16{dtype="bfloat16"},spmd-propagate,spmd-lower' | filecheck %s

// In either order the master is a shard, and only 16 bits travel.
// CHECK: pd_op.data(name = "w@MASTER", shape = [2, 4], dtype = float32
// CHECK: pd_op.parameter(name = "w", shape = [4, 4], dtype = bfloat16
// CHECK: dist.reduce_scatter({{.*}}) : tensor<2x4xbf16>
// CHECK: pd_op.sgd({{.*}}) : tensor<2x4xf32>
// CHECK: dist.all_gather({{.*}}) : tensor<4x4xbf16>
// CHECK-NOT: dist.all_gather
func.func @main() attributes {mesh = #dist.mesh<dp = 2>} {
  %x = pd_op.data(name = "x", shape = [8, 4], dtype = float32) : tensor<8x4xf32>
  %batch = dist.shard_tensor(%x, placement = [dp, _]) : tensor<8x4xf32>
  %w = pd_op.parameter(name = "w", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
  %lr = pd_op.data(name = "lr", shape = [], dtype = float32, persistable = true) : tensor<f32>
  %y = pd_op.matmul(%batch, %w) : tensor<8x4xf32>
  %loss = pd_op.sum(%y) : tensor<f32>
  %one = pd_op.full_like(%loss, value = 1.0) : tensor<f32>
  %dy = pd_op.sum_grad(%y, %one) : tensor<8x4xf32>
  %dx, %dw = pd_op.matmul_grad(%batch, %w, %dy) : none, tensor<4x4xf32>
  %new, %master = pd_op.sgd(%w, %lr, %dw) : tensor<4x4xf32>, none
  pd_op.write_back(%new, name = "w")
  pd_op.fetch(%loss, name = "loss")
  func.return
}
