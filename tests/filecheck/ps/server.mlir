// RUN: pirkit-opt %s -p 'add_optimizer_pass{mode=async},add_listen_and_serv_pass,add_rpc_global_flags_pass{max_merge_var_num=4 send_queue_size=2},add_listen_and_serv_pass' --print-between-passes | filecheck %s --check-prefixes=UPDATE,LISTEN,FLAGS
// RUN: pirkit-opt %s -p 'add_geo_optimizer_pass{mode=geo}' | filecheck %s --check-prefixes=GEO
// RUN: pirkit-opt %s -p 'add_lr_decay_table_pass{scheduler=ExponentialDecay gamma=0.5},delete_optimizer_pass' | filecheck %s --check-prefixes=DECAY

// UPDATE-LABEL: IR after add-optimizer-pass
// UPDATE-LABEL: func.func @server() attributes {mesh = #dist.mesh<server = 2>, local}
// UPDATE: ps.sparse_table({{.*}}, lazy = true)
// UPDATE: name = "table", shape = [-1, 2]{{.*}}#dist.sharded<[10, 2], [server, _]>
// UPDATE: name = "w", shape = [1, 6]{{.*}}#dist.sharded<[2, 6], [server, _]>
// UPDATE: pd_op.sgd{{.*}} : tensor<?x2xf32>
// UPDATE-NEXT: pd_op.momentum{{.*}} : tensor<1x6xf32>

// LISTEN-LABEL: IR after add-listen-and-serv-pass
// LISTEN-LABEL: func.func @server
// LISTEN-NEXT: %[[DW:.*]], %[[DT:.*]] = ps.listen_and_serv(names = ["w@GRAD", "table@GRAD"], {{.*}}fanin = 2, distributed_mode = "async")
// LISTEN-NOT: {{ps.listen_and_serv|pd_op.data.*@GRAD}}
// LISTEN: pd_op.sgd({{.*}}, %[[DT]])
// LISTEN-NEXT: pd_op.momentum(%{{.*}}, %[[DW]],

// FLAGS-LABEL: IR after add-rpc-global-flags-pass
// FLAGS: ps.listen_and_serv({{.*}}distributed_mode = "async", max_merge_var_num = 4, send_queue_size = 2)
// A second run adds nothing.
// FLAGS: func.func @server
// FLAGS-NEXT: ps.listen_and_serv
// FLAGS-NOT: ps.listen_and_serv

// GEO: ps.send_deltas(every = 10, deltas = ["table", "w"], values = ["velocity"])
// GEO-LABEL: func.func @local_optimizer
// GEO: pd_op.sgd{{.*}} : tensor<?x2xf32>
// GEO-LABEL: func.func @server
// GEO: %[[DELTA:.*]] = pd_op.data(name = "w@DELTA"
// GEO-NEXT: %[[SHARE:.*]] = pd_op.scale(%[[DELTA]], scale = 0.5)
// GEO-NEXT: pd_op.add(%{{.*}}, %[[SHARE]])
// GEO-NOT: pd_op.momentum

// DECAY-NOT: @LR_DECAY_COUNTER@
// DECAY-LABEL: func.func @server
// DECAY: name = "@LR_DECAY_COUNTER@"
// DECAY: pd_op.elementwise_pow
// DECAY: %[[RATE:.*]] = pd_op.multiply(%lr,
// DECAY: pd_op.sgd(%table, %[[RATE]],
// DECAY: pd_op.write_back({{.*}}, name = "@LR_DECAY_COUNTER@")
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
