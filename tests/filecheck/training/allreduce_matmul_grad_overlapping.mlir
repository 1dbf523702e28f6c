// RUN: pirkit-opt %s -p 'allreduce_matmul_grad_overlapping' | filecheck %s

// Both weight gradients, and the bias gradient, lie between the start and the wait.
// CHECK-LABEL: @two_layers
// CHECK: pd_op.add_n
// CHECK-NEXT: [[STARTED:%.*]] = dist.all_reduce_start({{.*}}<mp = 2>)
// CHECK: pd_op.matmul({{.*}}transpose_x = true) : tensor<6x3xf32>
// CHECK: pd_op.matmul({{.*}}transpose_x = true) : tensor<6x3xf32>
// CHECK-NEXT: pd_op.sum
// CHECK-NEXT: dist.wait([[STARTED]])
// CHECK-NEXT: dist.all_reduce({{.*}}<dp = 2>)
func.func @two_layers() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %x = pd_op.data(name = "x", shape = [2, 4, 6], dtype = float32) : tensor<2x4x6xf32>
  %w = pd_op.data(name = "w", shape = [6, 3], dtype = float32) {sharded = #dist.sharded<[6, 6], [_, mp]>} : tensor<6x3xf32>
  %g = pd_op.data(name = "g", shape = [2, 4, 3], dtype = float32) {sharded = #dist.sharded<[2, 4, 6], [_, _, mp]>} : tensor<2x4x3xf32>
  %0, %1 = pd_op.matmul_grad(%x, %w, %g) : tensor<2x4x6xf32>, tensor<6x3xf32>
  %2 = dist.all_reduce(%1, over = <dp = 2>) : tensor<6x3xf32>
  %3, %4, %5 = pd_op.fused_gemm_epilogue_grad(%x, %w, none, %g) : tensor<2x4x6xf32>, tensor<6x3xf32>, tensor<3xf32>
  %6 = pd_op.add_n([%0, %3]) : tensor<2x4x6xf32>
  %7 = dist.all_reduce(%6, over = <mp = 2>) : tensor<2x4x6xf32>
  pd_op.fetch(%2, name = "out0", col = 0)
  pd_op.fetch(%4, name = "out1", col = 1)
  pd_op.fetch(%5, name = "out2", col = 2)
  pd_op.fetch(%7, name = "out3", col = 3)
  func.return
}

// Plain data parallelism.
// CHECK-LABEL: @only_the_weight_is_reduced
// CHECK-NOT: all_reduce_start
// CHECK: func.return
func.func @only_the_weight_is_reduced() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %x = pd_op.data(name = "x", shape = [2, 4, 6], dtype = float32) : tensor<2x4x6xf32>
  %w = pd_op.data(name = "w", shape = [6, 3], dtype = float32) {sharded = #dist.sharded<[6, 6], [_, mp]>} : tensor<6x3xf32>
  %g = pd_op.data(name = "g", shape = [2, 4, 3], dtype = float32) {sharded = #dist.sharded<[2, 4, 6], [_, _, mp]>} : tensor<2x4x3xf32>
  %0, %1 = pd_op.matmul_grad(%x, %w, %g) : tensor<2x4x6xf32>, tensor<6x3xf32>
  %2 = dist.all_reduce(%1, over = <dp = 2>) : tensor<6x3xf32>
  pd_op.fetch(%0, name = "out0", col = 0)
  pd_op.fetch(%2, name = "out1", col = 1)
  func.return
}

// What is reduced depends on the weight gradient.
// CHECK-LABEL: @needs_the_weight_gradient
// CHECK-NOT: all_reduce_start
// CHECK: func.return
func.func @needs_the_weight_gradient() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %x = pd_op.data(name = "x", shape = [2, 4, 6], dtype = float32) : tensor<2x4x6xf32>
  %w = pd_op.data(name = "w", shape = [6, 3], dtype = float32) {sharded = #dist.sharded<[6, 6], [_, mp]>} : tensor<6x3xf32>
  %g = pd_op.data(name = "g", shape = [2, 4, 3], dtype = float32) {sharded = #dist.sharded<[2, 4, 6], [_, _, mp]>} : tensor<2x4x3xf32>
  %0, %1 = pd_op.matmul_grad(%x, %w, %g) : tensor<2x4x6xf32>, tensor<6x3xf32>
  %2 = pd_op.matmul(%g, %1, transpose_y = true) : tensor<2x4x6xf32>
  %3 = pd_op.add_n([%0, %2]) : tensor<2x4x6xf32>
  %4 = dist.all_reduce(%3, over = <mp = 2>) : tensor<2x4x6xf32>
  pd_op.fetch(%4, name = "out0", col = 0)
  func.return
}
