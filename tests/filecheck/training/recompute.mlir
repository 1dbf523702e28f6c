// RUN: pirkit-opt %s --split-input-file --verify-diagnostics -p 'auto_parallel_recompute' | filecheck %s
// RUN: pirkit-opt %s --split-input-file --verify-diagnostics -p 'auto_parallel_recompute_pir,cse' | filecheck %s

// A marked segment is cloned behind a gradient, and its grad ops read the clones.
// CHECK-LABEL: func.func
// CHECK: pd_op.exp_grad
// CHECK: %[[X:.*]] = pd_op.depend
// CHECK: pd_op.matmul(%[[X]], {{.*}}bwd_recompute_id = 5
// CHECK: %[[T:.*]] = pd_op.tanh({{.*}}bwd_recompute_id = 5
// CHECK: pd_op.tanh_grad(%[[T]],
builtin.module {
  func.func @main() {
    %0 = pd_op.data(name = "x", shape = [8, 4], dtype = float32) : tensor<8x4xf32>
    %1 = pd_op.parameter(name = "w", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
    %2 = pd_op.data(name = "rate", shape = [1], dtype = float32, persistable = true) : tensor<1xf32>
    %3 = pd_op.matmul(%0, %1) {fwd_recompute_id = 5 : i32} : tensor<8x4xf32>
    %4 = pd_op.tanh(%3) {fwd_recompute_id = 5 : i32} : tensor<8x4xf32>
    %5 = pd_op.relu(%4) {fwd_recompute_id = 5 : i32} : tensor<8x4xf32>
    %6 = pd_op.scale(%5, scale = 2.0) {fwd_recompute_id = 5 : i32} : tensor<8x4xf32>
    %7 = pd_op.exp(%6) : tensor<8x4xf32>
    %8 = pd_op.mean(%7) : tensor<f32>
    %9 = pd_op.full_like(%8, value = 1.0) : tensor<f32>
    %10 = pd_op.mean_grad(%7, %9) : tensor<8x4xf32>
    %11 = pd_op.exp_grad(%7, %10) : tensor<8x4xf32>
    %12 = pd_op.scale(%11, scale = 2.0) : tensor<8x4xf32>
    %13 = pd_op.relu_grad(%5, %12) : tensor<8x4xf32>
    %14 = pd_op.tanh_grad(%4, %13) : tensor<8x4xf32>
    %15, %16 = pd_op.matmul_grad(%0, %1, %14) : tensor<8x4xf32>, tensor<4x4xf32>
    %17, %18 = pd_op.sgd(%1, %2, %16) : tensor<4x4xf32>, none
    pd_op.write_back(%17, name = "w")
    pd_op.fetch(%8, name = "y")
    func.return
  }
}

// -----

// Nothing is gained where the backward pass saves no activation.
// CHECK-LABEL: func.func
// CHECK-NOT: bwd_recompute_id
// CHECK: func.return
builtin.module {
  func.func @main() {
    %0 = pd_op.data(name = "x", shape = [8, 4], dtype = float32) : tensor<8x4xf32>
    %1 = pd_op.parameter(name = "w", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
    %2 = pd_op.data(name = "rate", shape = [1], dtype = float32, persistable = true) : tensor<1xf32>
    %3 = pd_op.matmul(%0, %1) : tensor<8x4xf32>
    %4 = pd_op.mean(%3) : tensor<f32>
    %5 = pd_op.full_like(%4, value = 1.0) : tensor<f32>
    %6 = pd_op.mean_grad(%3, %5) : tensor<8x4xf32>
    %7, %8 = pd_op.matmul_grad(%0, %1, %6) : tensor<8x4xf32>, tensor<4x4xf32>
    %9, %10 = pd_op.sgd(%1, %2, %8) : tensor<4x4xf32>, none
    pd_op.write_back(%9, name = "w")
    pd_op.fetch(%4, name = "y")
    func.return
  }
}

// -----

// An inference program is refused.
// CHECK-LABEL: error:
// CHECK-SAME: no backward pass
builtin.module {
  func.func @main() {
    %0 = pd_op.data(name = "x", shape = [8, 4], dtype = float32) : tensor<8x4xf32>
    %1 = pd_op.parameter(name = "w", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
    %2 = pd_op.matmul(%0, %1) : tensor<8x4xf32>
    %3 = pd_op.relu(%2) : tensor<8x4xf32>
    %4 = pd_op.softmax(%3) : tensor<8x4xf32>
    pd_op.fetch(%4, name = "y")
    func.return
  }
}
