// RUN: pirkit-opt %s --split-input-file --check -p 'fuse_dot_product_attention{flash=true}' | filecheck %s

// A constant causal mask and the usual scale leave no op.
// CHECK-LABEL: func.func
// CHECK-NOT: {{triu|scale}}
// CHECK: pd_op.flash_attn({{.*}}, causal = true)
func.func @main() {
  %0 = pd_op.data(name = "q", shape = [2, 2, 3, 4], dtype = float32) : tensor<2x2x3x4xf32>
  %1 = pd_op.data(name = "k", shape = [2, 2, 3, 4], dtype = float32) : tensor<2x2x3x4xf32>
  %2 = pd_op.data(name = "v", shape = [2, 2, 3, 4], dtype = float32) : tensor<2x2x3x4xf32>
  %3 = pd_op.matmul(%0, %1, transpose_y = true) : tensor<2x2x3x3xf32>
  %4 = pd_op.scale(%3, scale = 0.5) : tensor<2x2x3x3xf32>
  %5 = pd_op.full(shape = [3, 3], value = -1.0e+09) : tensor<3x3xf32>
  %6 = pd_op.triu(%5, diagonal = 1) : tensor<3x3xf32>
  %7 = pd_op.add(%4, %6) : tensor<2x2x3x3xf32>
  %8 = pd_op.softmax(%7) : tensor<2x2x3x3xf32>
  %9 = pd_op.matmul(%8, %2) : tensor<2x2x3x4xf32>
  pd_op.fetch(%9, name = "out0")
  func.return
}

// -----

// A query that sees one key ahead is not causal.
// CHECK-LABEL: func.func
// CHECK: pd_op.triu
// CHECK: pd_op.flash_attn(
// CHECK-NOT: causal
// CHECK: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "q", shape = [2, 2, 3, 4], dtype = float32) : tensor<2x2x3x4xf32>
  %1 = pd_op.data(name = "k", shape = [2, 2, 3, 4], dtype = float32) : tensor<2x2x3x4xf32>
  %2 = pd_op.data(name = "v", shape = [2, 2, 3, 4], dtype = float32) : tensor<2x2x3x4xf32>
  %3 = pd_op.matmul(%0, %1, transpose_y = true) : tensor<2x2x3x3xf32>
  %4 = pd_op.scale(%3, scale = 0.5) : tensor<2x2x3x3xf32>
  %5 = pd_op.full(shape = [3, 3], value = -1.0e+09) : tensor<3x3xf32>
  %6 = pd_op.triu(%5, diagonal = 2) : tensor<3x3xf32>
  %7 = pd_op.add(%4, %6) : tensor<2x2x3x3xf32>
  %8 = pd_op.softmax(%7) : tensor<2x2x3x3xf32>
  %9 = pd_op.matmul(%8, %2) : tensor<2x2x3x4xf32>
  pd_op.fetch(%9, name = "out0")
  func.return
}

// -----

// The weights are fetched.
// CHECK-LABEL: func.func
// CHECK-NOT: {{flash_attn|fused}}
// CHECK: func.return
func.func @main() {
  %0 = pd_op.data(name = "q", shape = [2, 2, 3, 4], dtype = float32) : tensor<2x2x3x4xf32>
  %1 = pd_op.data(name = "k", shape = [2, 2, 3, 4], dtype = float32) : tensor<2x2x3x4xf32>
  %2 = pd_op.data(name = "v", shape = [2, 2, 3, 4], dtype = float32) : tensor<2x2x3x4xf32>
  %3 = pd_op.matmul(%0, %1, transpose_y = true) : tensor<2x2x3x3xf32>
  %4 = pd_op.scale(%3, scale = 0.5) : tensor<2x2x3x3xf32>
  %5 = pd_op.full(shape = [3, 3], value = -1.0e+09) : tensor<3x3xf32>
  %6 = pd_op.triu(%5, diagonal = 1) : tensor<3x3xf32>
  %7 = pd_op.add(%4, %6) : tensor<2x2x3x3xf32>
  %8 = pd_op.softmax(%7) : tensor<2x2x3x3xf32>
  %9 = pd_op.matmul(%8, %2) : tensor<2x2x3x4xf32>
  pd_op.fetch(%9, name = "out0")
  pd_op.fetch(%8, name = "out1", col = 1)
  func.return
}
