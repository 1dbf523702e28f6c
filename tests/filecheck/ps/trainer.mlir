// RUN: pirkit-opt %s -p 'distributed_ops_pass,delete_optimizer_pass,append_send_ops_pass,dce' --print-between-passes | filecheck %s --check-prefixes=OPS,DELETE,SEND
// RUN: pirkit-opt %s -p 'append_send_ops_pass{mode=async}' | filecheck %s --check-prefixes=ASYNC
// RUN: pirkit-opt %s -p 'ps_gpu_pass,ps_transpile_pass,dce' --print-between-passes | filecheck %s --check-prefixes=GPU,TRANSPILE

// OPS-LABEL: IR after distributed-ops-pass
// OPS-NOT: pd_op.embedding
// OPS: ps.distributed_lookup_table(%table, [%ids, %more], table = "table", padding_idx = [-1, 0])
// OPS-NOT: {{ps.distributed_lookup_table|pd_op.embedding}}
// OPS: %[[GRAD:.*]] = ps.distributed_push_sparse(%table, [%ids, %more], [%dx, %dx], table = "table", gradient = "table@GRAD"
// OPS-NEXT: pd_op.sgd(%table, %lr, %[[GRAD]])

// DELETE-LABEL: IR after delete-optimizer-pass
// DELETE-LABEL: func.func @main
// DELETE-NOT: {{pd_op.sgd|pd_op.momentum|name = "lr"|name = "velocity"|write_back}}
// DELETE-LABEL: func.func @server
// DELETE: ps.sparse_table(table = "table", rows = 10, state = ["table"], inputs = ["table@GRAD"])
// DELETE: pd_op.sgd
// DELETE-NEXT: pd_op.momentum

// Each trainer sends its own part of the gradient; only the loss is reduced.
// SEND-LABEL: IR after append-send-ops-pass
// SEND: ps.recv(names = ["w"]) : [tensor<2x6xf32>]
// SEND: ps.distributed_lookup_table{{.*}} : [tensor<2x3x2xf32>, tensor<2x3x2xf32>]
// SEND: %{{.*}}, %[[DW:.*]] = pd_op.matmul_grad
// SEND-NOT: dist.all_reduce{{.*}}tensor<2x6xf32>
// SEND: ps.distributed_push_sparse{{.*}} : none
// SEND-NOT: dist.all_reduce{{.*}}tensor<2x6xf32>
// SEND: ps.send([%[[DW]]], names = ["w@GRAD"])
// SEND-NEXT: ps.send_barrier()

// ASYNC-NOT: dist.all_reduce
// ASYNC: pd_op.scale({{.*}}, scale = 2.0) : tensor<2x6xf32>
// ASYNC-NOT: dist.all_reduce
// ASYNC: ps.send(
// ASYNC-NEXT: func.return

// GPU-LABEL: IR after ps-gpu-pass
// GPU: ps.pull_gpups_sparse(%table, [%ids, %more]
// GPU: ps.pull_gpups_sparse_grad
// GPU-NEXT: pd_op.momentum
// GPU-LABEL: func.func @server
// GPU: pd_op.sgd
// GPU-NOT: pd_op.momentum

// TRANSPILE-LABEL: IR after ps-transpile-pass
// TRANSPILE: %[[DW:.*]] = dist.all_reduce({{.*}}, over = <trainer = 2>) : tensor<2x6xf32>
// TRANSPILE: ps.pull_gpups_sparse_grad{{.*}} : none
// TRANSPILE: pd_op.momentum(%{{.*}}, %[[DW]],
func.func @main() attributes {ps = {trainers = 2, servers = 2}} {
  %ids = pd_op.data(name = "ids", shape = [4, 3], dtype = int64) : tensor<4x3xi64>
  %more = pd_op.data(name = "more", shape = [4, 3], dtype = int64) : tensor<4x3xi64>
  %table = pd_op.parameter(name = "table", shape = [10, 2], dtype = float32) : tensor<10x2xf32>
  %w = pd_op.parameter(name = "w", shape = [2, 6], dtype = float32) : tensor<2x6xf32>
  %v = pd_op.data(name = "velocity", shape = [2, 6], dtype = float32, persistable = true) : tensor<2x6xf32>
  %lr = pd_op.data(name = "lr", shape = [], dtype = float32, persistable = true) : tensor<f32>
  %a = pd_op.embedding(%ids, %table) : tensor<4x3x2xf32>
  %b = pd_op.embedding(%more, %table, padding_idx = 0) : tensor<4x3x2xf32>
  %x = pd_op.add(%a, %b) : tensor<4x3x2xf32>
  %y = pd_op.matmul(%x, %w) : tensor<4x3x6xf32>
  %loss = pd_op.sum(%y) : tensor<f32>
  %one = pd_op.full_like(%loss, value = 1.0) : tensor<f32>
  %dy = pd_op.sum_grad(%y, %one) : tensor<4x3x6xf32>
  %dx, %dw = pd_op.matmul_grad(%x, %w, %dy) : tensor<4x3x2xf32>, tensor<2x6xf32>
  %da = pd_op.embedding_grad(%ids, %table, %dx) : tensor<10x2xf32>
  %db = pd_op.embedding_grad(%more, %table, %dx, padding_idx = 0) : tensor<10x2xf32>
  %dt = pd_op.add_n([%da, %db]) : tensor<10x2xf32>
  %t1, %mt = pd_op.sgd(%table, %lr, %dt) : tensor<10x2xf32>, none
  %w1, %v1, %mw = pd_op.momentum(%w, %dw, %v, %lr, mu = 0.9) : tensor<2x6xf32>, tensor<2x6xf32>, none
  pd_op.fetch(%loss, name = "loss")
  pd_op.write_back(%t1, name = "table")
  pd_op.write_back(%w1, name = "w")
  pd_op.write_back(%v1, name = "velocity")
  func.return
}
