// RUN: pirkit-opt %s -p 'delete_extra_optimizer_pass,fake_init_ops_pass,build_pserver_startup_program_pass,delete_unused_in_startup_pass,dce' --print-between-passes | filecheck %s --check-prefixes=EXTRA,FAKE,BUILD,UNUSED

// EXTRA-LABEL: IR after delete-extra-optimizer-pass
// EXTRA-LABEL: func.func @startup
// EXTRA-NOT: pd_op.full
// EXTRA: name = "table"
// EXTRA-NEXT: name = "w"
// EXTRA-NEXT: name = "spare"
// EXTRA-NEXT: func.return
// EXTRA-LABEL: func.func @server_startup
// EXTRA: name = "velocity"

// FAKE-LABEL: IR after fake-init-ops-pass
// FAKE-NOT: pd_op.parameter
// FAKE: %[[TABLE:.*]] = ps.fake_init(table = "table", shape = [10, 2], dtype = float32)
// FAKE: ps.distributed_lookup_table(%[[TABLE]],
// FAKE-LABEL: func.func @startup
// FAKE-NOT: pd_op.gaussian
// FAKE: ps.fake_init
// FAKE-LABEL: func.func @server_startup
// FAKE: pd_op.gaussian

// BUILD-LABEL: IR after build-pserver-startup-program-pass
// BUILD-LABEL: func.func @server_startup
// BUILD-NOT: pd_op.gaussian
// BUILD: ps.init_rows(state = "table", initializer = "gaussian", numbers = [0.0, 0.5], key = 1)
// BUILD-NEXT: %[[W:.*]] = dist.slice({{.*}}, over = <server = 2>, dim = 0) : tensor<1x6xf32>
// BUILD-NEXT: pd_op.write_back(%[[W]], name = "w") {sharded

// UNUSED-LABEL: IR after delete-unused-in-startup-pass
// UNUSED-LABEL: func.func @startup
// UNUSED-NEXT: func.return
// UNUSED-LABEL: func.func @server_startup
// UNUSED-NOT: shape = [3]
// UNUSED: name = "lr"
// UNUSED-NEXT: func.return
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
func.func @startup() {
  %table = pd_op.gaussian(shape = [10, 2], std = 0.5, key = 1) : tensor<10x2xf32>
  %w = pd_op.uniform(shape = [2, 6], key = 2) : tensor<2x6xf32>
  %v = pd_op.full(shape = [2, 6], value = 0.0) : tensor<2x6xf32>
  %lr = pd_op.full(shape = [], value = 0.5) : tensor<f32>
  %spare = pd_op.uniform(shape = [3], key = 3) : tensor<3xf32>
  pd_op.write_back(%table, name = "table")
  pd_op.write_back(%w, name = "w")
  pd_op.write_back(%v, name = "velocity")
  pd_op.write_back(%lr, name = "lr")
  pd_op.write_back(%spare, name = "spare")
  func.return
}
