// RUN: pirkit-opt %s -p 'auto_parallel_c_embedding_pass' | filecheck %s

// The table stays split, forward and backward.
// CHECK-LABEL: @split_table
// CHECK-NOT: all_gather
// CHECK: pd_op.c_embedding(
// CHECK-NEXT: dist.all_reduce({{.*}}<mp = 2>) : tensor<5x4xf32>
// CHECK: pd_op.c_embedding_grad({{.*}} : tensor<3x4xf32>
// CHECK-NEXT: pd_op.fetch
func.func @split_table() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %ids = pd_op.data(name = "ids", shape = [5], dtype = int64) : tensor<5xi64>
  %rows = pd_op.data(name = "rows", shape = [3, 4], dtype = float32) {sharded = #dist.sharded<[6, 4], [mp, _]>} : tensor<3x4xf32>
  %0 = dist.all_gather(%rows, over = <mp = 2>, dim = 0) : tensor<6x4xf32>
  %1 = pd_op.embedding(%ids, %0) : tensor<5x4xf32>
  %2 = pd_op.embedding_grad(%ids, %0, %1) : tensor<6x4xf32>
  %3 = dist.slice(%2, over = <mp = 2>, dim = 0) : tensor<3x4xf32>
  pd_op.fetch(%1, name = "out0", col = 0)
  pd_op.fetch(%3, name = "out1", col = 1)
  func.return
}

// Each rank looks up other ids, as under a sharded optimizer.
// CHECK-LABEL: @ids_differ
// CHECK-NOT: c_embedding
// CHECK: func.return
func.func @ids_differ() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %ids = pd_op.data(name = "ids", shape = [5], dtype = int64) {sharded = #dist.sharded<[10], [mp]>} : tensor<5xi64>
  %rows = pd_op.data(name = "rows", shape = [3, 4], dtype = float32) {sharded = #dist.sharded<[6, 4], [mp, _]>} : tensor<3x4xf32>
  %0 = dist.all_gather(%rows, over = <mp = 2>, dim = 0) : tensor<6x4xf32>
  %1 = pd_op.embedding(%ids, %0) : tensor<5x4xf32>
  pd_op.fetch(%1, name = "out0", col = 0)
  func.return
}

// The gather would stay.
// CHECK-LABEL: @table_is_needed_whole
// CHECK-NOT: c_embedding
// CHECK: func.return
func.func @table_is_needed_whole() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %ids = pd_op.data(name = "ids", shape = [5], dtype = int64) : tensor<5xi64>
  %rows = pd_op.data(name = "rows", shape = [3, 4], dtype = float32) {sharded = #dist.sharded<[6, 4], [mp, _]>} : tensor<3x4xf32>
  %0 = dist.all_gather(%rows, over = <mp = 2>, dim = 0) : tensor<6x4xf32>
  %1 = pd_op.embedding(%ids, %0) : tensor<5x4xf32>
  pd_op.fetch(%0, name = "out0", col = 0)
  pd_op.fetch(%1, name = "out1", col = 1)
  func.return
}
