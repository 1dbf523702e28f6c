// A table that is also a layer's weight, no optimizer, no devices, no schedule and no startup.
// RUN: pirkit-opt %s -p add_lr_decay_table_pass,distributed_ops_pass,split_heter_worker_ops_pass,split_trainer_ops_pass,set_heter_pipeline_opt_pass,ps_transpile_pass | filecheck %s
// RUN: pirkit-opt %s -p ps_gpu_pass,delete_optimizer_pass,append_send_ops_pass,delete_extra_optimizer_pass,fake_init_ops_pass,add_optimizer_pass,build_pserver_startup_program_pass,delete_unused_in_startup_pass | filecheck %s --check-prefix=JOB

// CHECK: func.func @main
// CHECK-NEXT: pd_op.data
// CHECK-NEXT: pd_op.parameter
// CHECK-NEXT: pd_op.embedding
// CHECK-NEXT: pd_op.matmul
// CHECK-NEXT: pd_op.fetch
// CHECK-NEXT: func.return
// CHECK-NOT: func.func

// JOB: pd_op.parameter
// JOB-NEXT: pd_op.embedding
// JOB-NOT: ps.send(
// JOB-LABEL: func.func @server
// JOB-NEXT: func.return
// JOB-NOT: func.func
func.func @main() {
  %ids = pd_op.data(name = "ids", shape = [4], dtype = int64) : tensor<4xi64>
  %table = pd_op.parameter(name = "table", shape = [10, 2], dtype = float32) : tensor<10x2xf32>
  %x = pd_op.embedding(%ids, %table) : tensor<4x2xf32>
  %y = pd_op.matmul(%x, %table, transpose_y = true) : tensor<4x10xf32>
  pd_op.fetch(%y, name = "y")
  func.return
}
