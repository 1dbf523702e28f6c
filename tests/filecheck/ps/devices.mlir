// RUN: pirkit-opt %s -p 'append_send_ops_pass,split_heter_worker_ops_pass,split_trainer_ops_pass,set_heter_pipeline_opt_pass,dce' --print-between-passes | filecheck %s --check-prefixes=WORKER,TRAINER,PIPELINE
// RUN: pirkit-opt %s -p 'split_fl_ops_pass{trainers=1}' | filecheck %s --check-prefixes=FL

// The gradient follows the one op that has a device.
// WORKER-LABEL: IR after split-heter-worker-ops-pass
// WORKER: ps.heter_listen_and_serv(stage = 1, device = "gpu:1") {
// WORKER-NEXT: pd_op.matmul(
// WORKER-NEXT: pd_op.yield
// WORKER: pd_op.sum_grad
// WORKER: ps.heter_listen_and_serv(stage = 1, device = "gpu:1") {
// WORKER-NEXT: pd_op.matmul_grad
// WORKER-NEXT: pd_op.yield

// TRAINER-LABEL: IR after split-trainer-ops-pass
// TRAINER-NOT: {{ps.recv|pd_op.matmul}}
// TRAINER: ps.send_and_recv([%{{[^,]*}}], peer = "worker_1", sends = ["cut.0"], receives = ["cut.1"]) : [tensor<2x3x6xf32>]
// TRAINER-NOT: pd_op.matmul
// TRAINER: ps.send_and_recv([%{{[^,]*}}], peer = "worker_1", sends = ["cut.2"], receives = ["cut.3"]) : [tensor<2x3x2xf32>]
// TRAINER-NOT: ps.send(
// TRAINER-LABEL: func.func @worker_1
// TRAINER-NEXT: ps.recv(names = ["w"])
// TRAINER-COUNT-2: ps.heter_listen_and_serv
// TRAINER: ps.send({{.*}}, names = ["w@GRAD"])

// PIPELINE-LABEL: IR after set-heter-pipeline-opt-pass
// PIPELINE: func.func @main{{.*}}heter_pipeline = {stage = 0 : i64, num_stages = 2 : i64, num_micro_batches = 1 : i64}
// PIPELINE: func.func @worker_1{{.*}}heter_pipeline = {stage = 1 : i64, num_stages = 2 : i64, num_micro_batches = 1 : i64}

// FL-NOT: {{name = "w"|pd_op.matmul}}
// FL: ps.send_and_recv([%x], peer = "party_b", sends = ["cut.0"], receives = ["cut.1"])
// FL: ps.send_and_recv([%dy], peer = "party_b", sends = ["cut.2"], receives = ["cut.3"])
// FL-NOT: ps.send_and_recv
// FL-LABEL: func.func @party_b
// FL-NOT: {{name = "ids"|name = "table"}}
// FL: pd_op.matmul(
// FL: pd_op.momentum
// FL: pd_op.write_back({{.*}}, name = "w")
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
  %y = pd_op.matmul(%x, %w) {op_device = "gpu:1"} : tensor<4x3x6xf32>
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
