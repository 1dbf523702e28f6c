// RUN: pirkit-opt %s --split-input-file --verify-diagnostics -p 'auto_parallel_quantization' | filecheck %s

// The weight has a scale for each column, the input one. The grad op reads the rounded values.
// CHECK-LABEL: func.func
// CHECK: pd_op.quantize_linear({{.*}}quant_axis = 1
// CHECK: %[[W:[0-9]+]], {{.*}} = pd_op.dequantize_linear
// CHECK: name = "w@INPUT@QUANT_ACCUM"
// CHECK: pd_op.quantize_linear({{.*}}quant_axis = -1
// CHECK: %[[X:[0-9]+]], {{.*}} = pd_op.dequantize_linear
// CHECK: pd_op.matmul(%[[X]], %[[W]])
// CHECK: pd_op.matmul_grad(%[[X]], %[[W]],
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

// A product of two activations is left alone.
// CHECK-LABEL: func.func
// CHECK-NOT: quantize_linear
// CHECK: func.return
builtin.module {
  func.func @main() {
    %0 = pd_op.data(name = "x", shape = [8, 4], dtype = float32) : tensor<8x4xf32>
    %1 = pd_op.parameter(name = "w", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
    %2 = pd_op.tanh(%1) : tensor<4x4xf32>
    %3 = pd_op.matmul(%0, %2) : tensor<8x4xf32>
    pd_op.fetch(%3, name = "y")
    func.return
  }
}
