// RUN: pirkit-opt %s -p 'auto_parallel_fused_linear_promotion,fuse_gemm_epilogue' | filecheck %s

// Only the group's first rank adds the bias.
// CHECK-LABEL: @row_parallel
// CHECK: dist.to_partial
// CHECK-NEXT: pd_op.fused_gemm_epilogue
// CHECK-NEXT: dist.all_reduce
// CHECK-NEXT: pd_op.fetch
func.func @row_parallel() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %x = pd_op.data(name = "x", shape = [4, 3], dtype = float32) {sharded = #dist.sharded<[4, 6], [_, mp]>} : tensor<4x3xf32>
  %w = pd_op.data(name = "w", shape = [3, 2], dtype = float32) {sharded = #dist.sharded<[6, 2], [mp, _]>} : tensor<3x2xf32>
  %b = pd_op.data(name = "b", shape = [2], dtype = float32) : tensor<2xf32>
  %0 = pd_op.matmul(%x, %w) : tensor<4x2xf32>
  %1 = dist.all_reduce(%0, over = <mp = 2>) : tensor<4x2xf32>
  %2 = pd_op.add(%1, %b) : tensor<4x2xf32>
  pd_op.fetch(%2, name = "out0", col = 0)
  func.return
}

// The sum is scattered by rows.
// CHECK-LABEL: @sequence_parallel
// CHECK: pd_op.fused_gemm_epilogue
// CHECK-NEXT: dist.reduce_scatter
// CHECK-NEXT: pd_op.fetch
func.func @sequence_parallel() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %x = pd_op.data(name = "x", shape = [4, 3], dtype = float32) {sharded = #dist.sharded<[4, 6], [_, mp]>} : tensor<4x3xf32>
  %w = pd_op.data(name = "w", shape = [3, 2], dtype = float32) {sharded = #dist.sharded<[6, 2], [mp, _]>} : tensor<3x2xf32>
  %b = pd_op.data(name = "b", shape = [2], dtype = float32) : tensor<2xf32>
  %0 = pd_op.matmul(%x, %w) : tensor<4x2xf32>
  %1 = dist.reduce_scatter(%0, over = <mp = 2>, dim = 0) : tensor<2x2xf32>
  %2 = pd_op.add(%1, %b) : tensor<2x2xf32>
  pd_op.fetch(%2, name = "out0", col = 0)
  func.return
}

// Each rank has a bias of its own.
// CHECK-LABEL: @bias_differs
// CHECK-NOT: to_partial
// CHECK: func.return
func.func @bias_differs() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %x = pd_op.data(name = "x", shape = [4, 3], dtype = float32) {sharded = #dist.sharded<[4, 6], [_, mp]>} : tensor<4x3xf32>
  %w = pd_op.data(name = "w", shape = [3, 2], dtype = float32) {sharded = #dist.sharded<[6, 2], [mp, _]>} : tensor<3x2xf32>
  %b = pd_op.data(name = "b", shape = [2], dtype = float32) {sharded = #dist.sharded<[4], [mp]>} : tensor<2xf32>
  %0 = pd_op.matmul(%x, %w) : tensor<4x2xf32>
  %1 = dist.all_reduce(%0, over = <mp = 2>) : tensor<4x2xf32>
  %2 = pd_op.add(%1, %b) : tensor<4x2xf32>
  pd_op.fetch(%2, name = "out0", col = 0)
  func.return
}

// A bias cannot join one term of a maximum.
// CHECK-LABEL: @maximum
// CHECK-NOT: to_partial
// CHECK: func.return
func.func @maximum() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %x = pd_op.data(name = "x", shape = [4, 3], dtype = float32) {sharded = #dist.sharded<[4, 6], [_, mp]>} : tensor<4x3xf32>
  %w = pd_op.data(name = "w", shape = [3, 2], dtype = float32) {sharded = #dist.sharded<[6, 2], [mp, _]>} : tensor<3x2xf32>
  %b = pd_op.data(name = "b", shape = [2], dtype = float32) : tensor<2xf32>
  %0 = pd_op.matmul(%x, %w) : tensor<4x2xf32>
  %1 = dist.all_reduce(%0, over = <mp = 2>, kind = "max") : tensor<4x2xf32>
  %2 = pd_op.add(%1, %b) : tensor<4x2xf32>
  pd_op.fetch(%2, name = "out0", col = 0)
  func.return
}
