// RUN: pirkit-opt %s --explain fuse_gemm_epilogue -o %t 2>&1 | filecheck %s --check-prefixes=CHECK,PASS
// RUN: pirkit-opt %s -p fuse --explain linear -o %t 2>&1 | filecheck %s --check-prefixes=CHECK,PATTERN

// Each near miss names its place, its op, the pattern and the condition.
func.func @main() {
  %x = pd_op.data(name = "x", shape = [3, 5], dtype = float32) : tensor<3x5xf32>
  %w = pd_op.data(name = "w", shape = [5, 3], dtype = float32) : tensor<5x3xf32>
  %b = pd_op.data(name = "b", shape = [3], dtype = float32) : tensor<3xf32>
  %column = pd_op.data(name = "column", shape = [3, 1], dtype = float32) : tensor<3x1xf32>
  %0 = pd_op.matmul(%x, %w) : tensor<3x3xf32>
  %1 = pd_op.add(%0, %column) : tensor<3x3xf32>
  %2 = pd_op.matmul(%x, %w) : tensor<3x3xf32>
  %3 = pd_op.add(%2, %b) : tensor<3x3xf32>
  %4 = pd_op.exp(%2) : tensor<3x3xf32>
  %5 = pd_op.matmul(%x, %w) : tensor<3x3xf32>
  %6 = pd_op.add(%5, %b) : tensor<3x3xf32>
  pd_op.fetch(%1, name = "column_added")
  pd_op.fetch(%3, name = "shared", col = 1)
  pd_op.fetch(%4, name = "other_reader", col = 2)
  pd_op.fetch(%6, name = "fused", col = 3)
  func.return
}

// CHECK: explain.mlir:11:{{[0-9]+}}: pd_op.add: linear: b is 3x1, expected [n]
// CHECK-NEXT: explain.mlir:12:{{[0-9]+}}: pd_op.matmul: linear: its result is also read by pd_op.exp ({{.*}}explain.mlir:14:{{[0-9]+}})
// PASS-NEXT: fuse_gemm_epilogue: 1 rewrites, 2 near misses
// PATTERN-NEXT: linear: 1 rewrites, 2 near misses
