// RUN: pirkit-opt %s --split-input-file --verify-diagnostics -p 'auto_parallel_amp' | filecheck %s

// The product and the relu are float16, the softmax float32, and their grad ops follow them.
// CHECK-LABEL: func.func
// CHECK: name = "loss_scaling"
// CHECK: pd_op.parameter({{.*}}tensor<4x4xf32>
// CHECK: pd_op.matmul({{.*}}xf16>
// CHECK: pd_op.relu({{.*}}xf16>
// CHECK: pd_op.softmax({{.*}}xf32>
// CHECK: pd_op.softmax_grad({{.*}}xf32>
// CHECK: pd_op.relu_grad({{.*}}xf16>
// CHECK: pd_op.matmul_grad({{.*}}xf16>
// CHECK: pd_op.check_finite_and_unscale
// CHECK: pd_op.sgd({{.*}}xf32>
// CHECK: pd_op.where
// CHECK: pd_op.update_loss_scaling
builtin.module {
  func.func @main() {
    %0 = pd_op.data(name = "x", shape = [8, 4], dtype = float32) : tensor<8x4xf32>
    %1 = pd_op.parameter(name = "w", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
    %2 = pd_op.data(name = "rate", shape = [1], dtype = float32, persistable = true) : tensor<1xf32>
    %3 = pd_op.matmul(%0, %1) : tensor<8x4xf32>
    %4 = pd_op.relu(%3) : tensor<8x4xf32>
    %5 = pd_op.softmax(%4) : tensor<8x4xf32>
    %6 = pd_op.mean(%5) : tensor<f32>
    %7 = pd_op.full_like(%6, value = 1.0) : tensor<f32>
    %8 = pd_op.mean_grad(%5, %7) : tensor<8x4xf32>
    %9 = pd_op.softmax_grad(%5, %8) : tensor<8x4xf32>
    %10 = pd_op.relu_grad(%4, %9) : tensor<8x4xf32>
    %11, %12 = pd_op.matmul_grad(%0, %1, %10) : tensor<8x4xf32>, tensor<4x4xf32>
    %13, %14 = pd_op.sgd(%1, %2, %12) : tensor<4x4xf32>, none
    pd_op.write_back(%13, name = "w")
    pd_op.fetch(%6, name = "y")
    func.return
  }
}

// -----

// Inference has no loss to scale, and its result stays float32.
// CHECK-LABEL: func.func
// CHECK-NOT: loss_scaling
// CHECK: pd_op.matmul({{.*}}xf16>
// CHECK: %[[Y:.*]] = pd_op.cast({{.*}}xf32>
// CHECK: pd_op.fetch(%[[Y]],
builtin.module {
  func.func @main() {
    %0 = pd_op.data(name = "x", shape = [8, 4], dtype = float32) : tensor<8x4xf32>
    %1 = pd_op.parameter(name = "w", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
    %2 = pd_op.matmul(%0, %1) : tensor<8x4xf32>
    pd_op.fetch(%2, name = "y")
    func.return
  }
}

// -----

// float64 is left alone.
// CHECK-LABEL: func.func
// CHECK-NOT: f16
// CHECK: func.return
builtin.module {
  func.func @main() {
    %0 = pd_op.data(name = "x", shape = [8, 4], dtype = float64) : tensor<8x4xf64>
    %1 = pd_op.parameter(name = "w", shape = [4, 4], dtype = float64) : tensor<4x4xf64>
    %2 = pd_op.matmul(%0, %1) : tensor<8x4xf64>
    %3 = pd_op.relu(%2) : tensor<8x4xf64>
    %4 = pd_op.softmax(%3) : tensor<8x4xf64>
    pd_op.fetch(%4, name = "y")
    func.return
  }
}
