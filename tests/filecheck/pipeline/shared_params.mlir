// RUN: pirkit-opt %s --split-input-file -p auto-parallel-sync-shared-params --check | filecheck %s

// CHECK: %[[COPY:.*]] = pd_op.data(name = "shared_w"{{.*}}initial_from = "w")
// CHECK: %h = pd_op.matmul(%x, %w)
// CHECK: %y = pd_op.matmul(%h, %[[COPY]], transpose_y = true)
// CHECK: pd_op.matmul_grad(%h, %[[COPY]],
// CHECK: pd_op.matmul_grad(%x, %w,
// CHECK: pd_op.sgd(%w, %lr, %dw)
// CHECK: pd_op.sgd(%[[COPY]], %lr, %dw)
func.func @main() attributes {mesh = #dist.mesh<pp = 2>} {
  %x = pd_op.data(name = "x", shape = [8, 4], dtype = float32) : tensor<8x4xf32>
  %w = pd_op.parameter(name = "w", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
  %lr = pd_op.data(name = "lr", shape = [], dtype = float32, persistable = true) : tensor<f32>
  %h = pd_op.matmul(%x, %w) : tensor<8x4xf32>
  %y = pd_op.matmul(%h, %w, transpose_y = true) : tensor<8x4xf32>
  %dy = pd_op.full_like(%y, value = 1.0) : tensor<8x4xf32>
  %dh, %last = pd_op.matmul_grad(%h, %w, %dy, transpose_y = true) : tensor<8x4xf32>, tensor<4x4xf32>
  %dx, %first = pd_op.matmul_grad(%x, %w, %dh) : none, tensor<4x4xf32>
  %dw = pd_op.add_n([%first, %last]) : tensor<4x4xf32>
  %new, %master = pd_op.sgd(%w, %lr, %dw) : tensor<4x4xf32>, none
  pd_op.write_back(%new, name = "w")
  func.return
}

// -----

// CHECK: func.func @untied
// CHECK-NOT: shared_
func.func @untied() attributes {mesh = #dist.mesh<dp = 2, pp = 2>} {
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
