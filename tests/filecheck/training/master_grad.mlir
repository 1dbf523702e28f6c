// RUN: pirkit-opt %s --split-input-file --verify-diagnostics -p 'auto_parallel_amp{dtype="bfloat16"},auto_parallel_master_grad_pass' | filecheck %s

// The parts of a tied weight's gradient are added in float32.
// CHECK-LABEL: func.func
// CHECK: pd_op.matmul_grad
// CHECK: pd_op.cast({{.*}}master_grad
// CHECK: pd_op.matmul_grad
// CHECK: pd_op.cast({{.*}}master_grad
// CHECK: %[[G:.*]] = pd_op.add_n({{.*}}xf32>
// CHECK: pd_op.sgd({{.*}}%[[G]]
builtin.module {
  func.func @main() {
    %0 = pd_op.data(name = "x", shape = [8, 4], dtype = float32) : tensor<8x4xf32>
    %1 = pd_op.parameter(name = "w", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
    %2 = pd_op.data(name = "rate", shape = [1], dtype = float32, persistable = true) : tensor<1xf32>
    %3 = pd_op.matmul(%0, %1) : tensor<8x4xf32>
    %4 = pd_op.matmul(%3, %1) : tensor<8x4xf32>
    %5 = pd_op.mean(%4) : tensor<f32>
    %6 = pd_op.full_like(%5, value = 1.0) : tensor<f32>
    %7 = pd_op.mean_grad(%4, %6) : tensor<8x4xf32>
    %8, %9 = pd_op.matmul_grad(%3, %1, %7) : tensor<8x4xf32>, tensor<4x4xf32>
    %10, %11 = pd_op.matmul_grad(%0, %1, %8) : tensor<8x4xf32>, tensor<4x4xf32>
    %12 = pd_op.add_n([%9, %11]) : tensor<4x4xf32>
    %13, %14 = pd_op.sgd(%1, %2, %12) : tensor<4x4xf32>, none
    pd_op.write_back(%13, name = "w")
    pd_op.fetch(%5, name = "y")
    func.return
  }
}

// -----

// A float32 gradient needs no cast.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.cast
// CHECK: func.return
builtin.module {
  func.func @main() {
    %0 = pd_op.data(name = "x", shape = [8, 4], dtype = float32) : tensor<8x4xf32>
    %1 = pd_op.parameter(name = "w", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
    %2 = pd_op.data(name = "rate", shape = [1], dtype = float32, persistable = true) : tensor<1xf32>
    %3 = pd_op.exp(%1) : tensor<4x4xf32>
    %4 = pd_op.mean(%3) : tensor<f32>
    %5 = pd_op.full_like(%4, value = 1.0) : tensor<f32>
    %6 = pd_op.mean_grad(%3, %5) : tensor<4x4xf32>
    %7 = pd_op.exp_grad(%3, %6) : tensor<4x4xf32>
    %8, %9 = pd_op.sgd(%1, %2, %7) : tensor<4x4xf32>, none
    pd_op.write_back(%8, name = "w")
    pd_op.fetch(%4, name = "y")
    func.return
  }
}

// -----

// An inference program is refused.
// CHECK-LABEL: error:
// CHECK-SAME: no optimizer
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
