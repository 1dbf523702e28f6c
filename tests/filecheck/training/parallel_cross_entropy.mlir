// RUN: pirkit-opt %s -p 'replace_with_parallel_cross_entropy' | filecheck %s

// Only one number for each row is sent, three times.
// CHECK-LABEL: @split_classes
// CHECK-NOT: all_gather
// CHECK: dist.all_reduce({{.*}}kind = "max") : tensor<4x1xf32>
// CHECK: dist.all_reduce({{.*}}) : tensor<4x1xf32>
// CHECK: dist.all_reduce({{.*}}) : tensor<4x1xf32>
// CHECK-NOT: dist.all_
// CHECK: func.return
func.func @split_classes() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %label = pd_op.data(name = "label", shape = [4, 1], dtype = int64) : tensor<4x1xi64>
  %logits = pd_op.data(name = "logits", shape = [4, 3], dtype = float32) {sharded = #dist.sharded<[4, 6], [_, mp]>} : tensor<4x3xf32>
  %0 = dist.all_gather(%logits, over = <mp = 2>, dim = 1) : tensor<4x6xf32>
  %1, %2 = pd_op.cross_entropy_with_softmax(%0, %label) : tensor<4x6xf32>, tensor<4x1xf32>
  %3 = pd_op.cross_entropy_with_softmax_grad(%label, %1, %2) : tensor<4x6xf32>
  %4 = dist.slice(%3, over = <mp = 2>, dim = 1) : tensor<4x3xf32>
  pd_op.fetch(%2, name = "out0", col = 0)
  pd_op.fetch(%4, name = "out1", col = 1)
  func.return
}

// The whole softmax is needed.
// CHECK-LABEL: @softmax_is_fetched
// CHECK-NOT: all_reduce
// CHECK: func.return
func.func @softmax_is_fetched() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %label = pd_op.data(name = "label", shape = [4, 1], dtype = int64) : tensor<4x1xi64>
  %logits = pd_op.data(name = "logits", shape = [4, 3], dtype = float32) {sharded = #dist.sharded<[4, 6], [_, mp]>} : tensor<4x3xf32>
  %0 = dist.all_gather(%logits, over = <mp = 2>, dim = 1) : tensor<4x6xf32>
  %1, %2 = pd_op.cross_entropy_with_softmax(%0, %label) : tensor<4x6xf32>, tensor<4x1xf32>
  pd_op.fetch(%1, name = "out0", col = 0)
  pd_op.fetch(%2, name = "out1", col = 1)
  func.return
}

// Each rank has other labels.
// CHECK-LABEL: @labels_differ
// CHECK-NOT: all_reduce
// CHECK: func.return
func.func @labels_differ() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %label = pd_op.data(name = "label", shape = [4, 1], dtype = int64) {sharded = #dist.sharded<[8, 1], [mp, _]>} : tensor<4x1xi64>
  %logits = pd_op.data(name = "logits", shape = [4, 3], dtype = float32) {sharded = #dist.sharded<[4, 6], [_, mp]>} : tensor<4x3xf32>
  %0 = dist.all_gather(%logits, over = <mp = 2>, dim = 1) : tensor<4x6xf32>
  %1, %2 = pd_op.cross_entropy_with_softmax(%0, %label) : tensor<4x6xf32>, tensor<4x1xf32>
  pd_op.fetch(%2, name = "out0", col = 0)
  func.return
}
