// RUN: pirkit-opt %s -p 'fuse_all_reduce{max_memory_size=64}' | filecheck %s

// Each dtype has its own bucket, and a max never joins a sum.
// CHECK-LABEL: @by_dtype_and_kind
// CHECK: dist.all_reduce({{.*}}kind = "max") : tensor<4xf32>
// CHECK: dist.all_reduce({{.*}}) : tensor<10xf32>
// CHECK: dist.all_reduce({{.*}}) : tensor<5xf16>
// CHECK-NOT: all_reduce
// CHECK: func.return
func.func @by_dtype_and_kind() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %a = pd_op.data(name = "a", shape = [2, 3], dtype = float32) : tensor<2x3xf32>
  %b = pd_op.data(name = "b", shape = [4], dtype = float32) : tensor<4xf32>
  %c = pd_op.data(name = "c", shape = [2], dtype = float16) : tensor<2xf16>
  %d = pd_op.data(name = "d", shape = [3], dtype = float16) : tensor<3xf16>
  %0 = dist.all_reduce(%a, over = <dp = 2>) : tensor<2x3xf32>
  %1 = dist.all_reduce(%c, over = <dp = 2>) : tensor<2xf16>
  %2 = dist.all_reduce(%b, over = <dp = 2>, kind = "max") : tensor<4xf32>
  %3 = dist.all_reduce(%b, over = <dp = 2>) : tensor<4xf32>
  %4 = dist.all_reduce(%d, over = <dp = 2>) : tensor<3xf16>
  pd_op.fetch(%0, name = "out0", col = 0)
  pd_op.fetch(%1, name = "out1", col = 1)
  pd_op.fetch(%2, name = "out2", col = 2)
  pd_op.fetch(%3, name = "out3", col = 3)
  pd_op.fetch(%4, name = "out4", col = 4)
  func.return
}

// Together these are 72 bytes.
// CHECK-LABEL: @over_the_limit
// CHECK-NOT: concat
// CHECK: func.return
func.func @over_the_limit() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %a = pd_op.data(name = "a", shape = [9], dtype = float32) : tensor<9xf32>
  %0 = dist.all_reduce(%a, over = <dp = 2>) : tensor<9xf32>
  %1 = dist.all_reduce(%a, over = <dp = 2>) : tensor<9xf32>
  pd_op.fetch(%0, name = "out0", col = 0)
  pd_op.fetch(%1, name = "out1", col = 1)
  func.return
}

// The second needs the result of the first.
// CHECK-LABEL: @dependent
// CHECK-NOT: concat
// CHECK: func.return
func.func @dependent() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %a = pd_op.data(name = "a", shape = [2, 3], dtype = float32) : tensor<2x3xf32>
  %b = pd_op.data(name = "b", shape = [4], dtype = float32) : tensor<4xf32>
  %0 = dist.all_reduce(%b, over = <dp = 2>) : tensor<4xf32>
  %1 = pd_op.relu(%0) : tensor<4xf32>
  %2 = dist.all_reduce(%1, over = <dp = 2>) : tensor<4xf32>
  pd_op.fetch(%2, name = "out0", col = 0)
  func.return
}

// Groups differ, or are made of micro-batches.
// CHECK-LABEL: @other_groups
// CHECK-NOT: concat
// CHECK: func.return
func.func @other_groups() attributes {mesh = #dist.mesh<dp = 2, mp = 2, micro = 2>, local} {
  %a = pd_op.data(name = "a", shape = [2, 3], dtype = float32) : tensor<2x3xf32>
  %b = pd_op.data(name = "b", shape = [4], dtype = float32) : tensor<4xf32>
  %0 = dist.all_reduce(%a, over = <dp = 2>) : tensor<2x3xf32>
  %1 = dist.all_reduce(%a, over = <micro = 2>) : tensor<2x3xf32>
  %2 = dist.all_reduce(%b, over = <micro = 2>) : tensor<4xf32>
  %3 = dist.all_reduce(%b, over = <mp = 2>) : tensor<4xf32>
  pd_op.fetch(%0, name = "out0", col = 0)
  pd_op.fetch(%1, name = "out1", col = 1)
  pd_op.fetch(%2, name = "out2", col = 2)
  pd_op.fetch(%3, name = "out3", col = 3)
  func.return
}

// A region has buckets of its own.
// CHECK-LABEL: @nested
// CHECK: dist.all_reduce({{.*}}) : tensor<4xf32>
// CHECK-NEXT: pd_op.if
// CHECK: dist.all_reduce({{.*}}) : tensor<10xf32>
// CHECK-NOT: all_reduce
// CHECK: func.return
func.func @nested() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %a = pd_op.data(name = "a", shape = [2, 3], dtype = float32) : tensor<2x3xf32>
  %b = pd_op.data(name = "b", shape = [4], dtype = float32) : tensor<4xf32>
  %c = pd_op.data(name = "c", shape = [1], dtype = bool) : tensor<1xi1>
  %0 = dist.all_reduce(%b, over = <dp = 2>) : tensor<4xf32>
  %1, %2 = pd_op.if(%c) {
    %3 = dist.all_reduce(%a, over = <dp = 2>) : tensor<2x3xf32>
    %4 = dist.all_reduce(%b, over = <dp = 2>) : tensor<4xf32>
    pd_op.yield(%3, %4)
  } else {
    pd_op.yield(%a, %b)
  } : tensor<2x3xf32>, tensor<4xf32>
  pd_op.fetch(%0, name = "out0", col = 0)
  pd_op.fetch(%1, name = "out1", col = 1)
  pd_op.fetch(%2, name = "out2", col = 2)
  func.return
}

// These two may meet the two of the other branch, which cannot share a message.
// CHECK-LABEL: @ranks_take_different_branches
// CHECK-NOT: concat
// CHECK: func.return
func.func @ranks_take_different_branches() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %b = pd_op.data(name = "b", shape = [4], dtype = float32) : tensor<4xf32>
  %c = pd_op.data(name = "c", shape = [1], dtype = bool) {sharded = #dist.sharded<[2], [dp]>} : tensor<1xi1>
  %1, %2 = pd_op.if(%c) {
    %3 = dist.all_reduce(%b, over = <dp = 2>) : tensor<4xf32>
    %4 = dist.all_reduce(%b, over = <dp = 2>) : tensor<4xf32>
    pd_op.yield(%3, %4)
  } else {
    %5 = dist.all_reduce(%b, over = <dp = 2>) : tensor<4xf32>
    %6 = dist.all_reduce(%5, over = <dp = 2>) : tensor<4xf32>
    pd_op.yield(%5, %6)
  } : tensor<4xf32>, tensor<4xf32>
  pd_op.fetch(%1, name = "out0", col = 0)
  pd_op.fetch(%2, name = "out1", col = 1)
  func.return
}
