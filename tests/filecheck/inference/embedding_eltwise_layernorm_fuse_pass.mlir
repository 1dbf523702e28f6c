// RUN: pirkit-opt %s --split-input-file --check -p embedding_eltwise_layernorm_fuse_pass | filecheck %s

// Two lookups.
// CHECK-LABEL: func.func
// CHECK: pd_op.fused_embedding_eltwise_layernorm
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5], dtype = int64) : tensor<2x5xi64>
  %1 = pd_op.parameter(name = "w0", shape = [7, 4], dtype = float32) : tensor<7x4xf32>
  %2 = pd_op.embedding(%0, %1) : tensor<2x5x4xf32>
  %3 = pd_op.parameter(name = "w1", shape = [9, 4], dtype = float32) : tensor<9x4xf32>
  %4 = pd_op.embedding(%0, %3) : tensor<2x5x4xf32>
  %5 = pd_op.add(%2, %4) : tensor<2x5x4xf32>
  %6 = pd_op.parameter(name = "w2", shape = [4], dtype = float32) : tensor<4xf32>
  %7 = pd_op.parameter(name = "w3", shape = [4], dtype = float32) : tensor<4xf32>
  %8, %9, %10 = pd_op.layer_norm(%5, %6, %7, begin_norm_axis = 2) : tensor<2x5x4xf32>, tensor<2x5xf32>, tensor<2x5xf32>
  pd_op.fetch(%8, name = "out0")
  func.return
}

// -----

// The fused op has no padding row.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.fused
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5], dtype = int64) : tensor<2x5xi64>
  %1 = pd_op.parameter(name = "w0", shape = [7, 4], dtype = float32) : tensor<7x4xf32>
  %2 = pd_op.embedding(%0, %1, padding_idx = 0) : tensor<2x5x4xf32>
  %3 = pd_op.parameter(name = "w1", shape = [9, 4], dtype = float32) : tensor<9x4xf32>
  %4 = pd_op.embedding(%0, %3) : tensor<2x5x4xf32>
  %5 = pd_op.add(%2, %4) : tensor<2x5x4xf32>
  %6 = pd_op.parameter(name = "w2", shape = [4], dtype = float32) : tensor<4xf32>
  %7 = pd_op.parameter(name = "w3", shape = [4], dtype = float32) : tensor<4xf32>
  %8, %9, %10 = pd_op.layer_norm(%5, %6, %7, begin_norm_axis = 2) : tensor<2x5x4xf32>, tensor<2x5xf32>, tensor<2x5xf32>
  pd_op.fetch(%8, name = "out0")
  func.return
}
