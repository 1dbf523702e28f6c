// RUN: pirkit-opt %s -p 'pipeline-scheduler-1F1B{num_micro_batches=4}' --check | filecheck %s
// RUN: pirkit-opt %s -p 'pipeline-scheduler-FThenB{num_micro_batches=2}' | filecheck %s --check-prefix=FTHENB
// RUN: pirkit-opt %s -p 'pipeline-scheduler-Eager1F1B{num_micro_batches=4}' | filecheck %s --check-prefix=EAGER
// RUN: pirkit-opt %s -p 'pipeline-scheduler-ZBH1{num_micro_batches=2}' | filecheck %s --check-prefix=ZBH1
// RUN: pirkit-opt %S/../../models/mlp_sgd/model.json -p 'pipeline-scheduler-VPP{pp_degree=2}' | filecheck %s --check-prefix=VPP
// RUN: pirkit-opt %S/../../models/mlp_sgd/model.json -p 'pipeline-scheduler-ZBVPP{pp_degree=2}' | filecheck %s --check-prefix=ZBV
// RUN: pirkit-opt %s -p 'pipeline-scheduler-Eager1F1B{num_micro_batches=2}' --verify-diagnostics | filecheck %s --check-prefix=FEW
// RUN: pirkit-opt %s -p pipeline-scheduler-VPP --verify-diagnostics | filecheck %s --check-prefix=SMALL

// CHECK: schedule = ["F0 F1 B0 F2 B1 F3 B2 B3", "F0 B0 F1 B1 F2 B2 F3 B3"]
// CHECK: dist.job F(stage = 0, chunk = 0)
// CHECK: dist.slice({{.*}}over = <micro = 4>, dim = 0) : tensor<1x4xf32>
// CHECK: dist.job F(stage = 1, chunk = 0)
// CHECK: dist.job B(stage = 1, chunk = 0)
// CHECK: dist.all_reduce({{.*}}over = <micro = 4>) : tensor<4x4xf32>
// CHECK: dist.job B(stage = 0, chunk = 0)
// CHECK: dist.job O(stage = 0, chunk = 0)
// CHECK-NEXT: dist.all_reduce({{.*}}over = <dp = 2>) : tensor<4x4xf32>
// CHECK-NEXT: pd_op.momentum
// CHECK: dist.job O(stage = 1, chunk = 0)

// FTHENB: schedule = ["F0 F1 B0 B1", "F0 F1 B0 B1"]
// EAGER: schedule = ["F0 F1 F2 B0 F3 B1 B2 B3",
// ZBH1: schedule = ["F0 F1 B0 W0 B1 W1", "F0 B0 F1 B1 W0 W1"]
// ZBH1: dist.job W(stage = 1, chunk = 0)
// ZBH1: pd_op.matmul_grad({{.*}}) : none, tensor<4x4xf32>
// VPP: schedule = ["F0 F1 F0.1 F1.1 F2 B0.1 F3 B1.1 F2.1 B0 F3.1 B1 B2.1 B3.1 B2 B3",
// ZBV: dist.job F(stage = 0, chunk = 0)
// ZBV: dist.job F(stage = 1, chunk = 0)
// ZBV: dist.job F(stage = 1, chunk = 1)
// ZBV: dist.job F(stage = 0, chunk = 1)
// ZBV: dist.job W(stage = 0, chunk = 1)
// FEW: num_micro_batches is 2, but 2 stages need at least 3
// SMALL: too few for 4 pipeline chunks
func.func @main() attributes {mesh = #dist.mesh<dp = 2, pp = 2>} {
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
