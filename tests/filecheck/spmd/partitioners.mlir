// RUN: pirkit-opt %s --split-input-file -p spmd-propagate,spmd-lower | filecheck %s

// A constant is made at its local size.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 4], dtype = float32) : tensor<8x4xf32>
    %1 = dist.shard_tensor(%0, placement = [a, _]) : tensor<8x4xf32>
    %2 = pd_op.full(shape = [8, 4], value = 1.0) : tensor<8x4xf32>
    %3 = pd_op.add(%1, %2) : tensor<8x4xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK: pd_op.full(shape = [4, 4], value = 1.0)

// -----

// An uneven constant asks for this rank's size.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [5, 4], dtype = float32) : tensor<5x4xf32>
    %1 = dist.shard_tensor(%0, placement = [a, _]) : tensor<5x4xf32>
    %2 = pd_op.full(shape = [5, 4], value = 1.0) : tensor<5x4xf32>
    %3 = pd_op.add(%1, %2) : tensor<5x4xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK: %[[START:[0-9]+]], %[[SIZE:[0-9]+]] = dist.span(over = <a = 2>, size = 5)
// CHECK: pd_op.full_with_tensor(%{{[0-9]+}}, shape = [%[[SIZE]], %{{[0-9]+}}]) : tensor<?x4xf32>

// -----

// A reshape names local sizes.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 12], dtype = float32) : tensor<8x12xf32>
    %1 = dist.shard_tensor(%0, placement = [a, b]) : tensor<8x12xf32>
    %2 = pd_op.reshape(%1, shape = [8, 4, 3]) : tensor<8x4x3xf32>
    pd_op.fetch(%2, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NEXT: pd_op.data
// CHECK-NEXT: pd_op.reshape(%{{[0-9]+}}, shape = [4, 2, 3])

// -----

// A shard of size 1 is not squeezed away.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [2, 1, 4], dtype = float32) : tensor<2x1x4xf32>
    %1 = dist.shard_tensor(%0, placement = [a, _, _]) : tensor<2x1x4xf32>
    %2 = pd_op.squeeze(%1) : tensor<2x4xf32>
    pd_op.fetch(%2, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK: pd_op.squeeze(%{{[0-9]+}}, axis = [1]) : tensor<1x4xf32>

// -----

// An expand names local sizes.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 1], dtype = float32) : tensor<8x1xf32>
    %1 = dist.shard_tensor(%0, placement = [a, _]) : tensor<8x1xf32>
    %2 = pd_op.expand(%1, shape = [8, 6]) : tensor<8x6xf32>
    pd_op.fetch(%2, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK: pd_op.expand(%{{[0-9]+}}, shape = [4, 6]) : tensor<4x6xf32>

// -----

// So does expand_as.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [1, 6], dtype = float32) : tensor<1x6xf32>
    %1 = pd_op.data(name = "y", shape = [8, 6], dtype = float32) : tensor<8x6xf32>
    %2 = dist.shard_tensor(%1, placement = [a, _]) : tensor<8x6xf32>
    %3 = pd_op.expand_as(%0, %2, target_shape = [8, 6]) : tensor<8x6xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK: pd_op.expand_as(%{{[0-9]+}}, %{{[0-9]+}}, target_shape = [4, 6]) : tensor<4x6xf32>

// -----

// The shape of a split tensor is the whole tensor's.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [-1, 6], dtype = float32) : tensor<?x6xf32>
    %1 = dist.shard_tensor(%0, placement = [a, _]) : tensor<?x6xf32>
    %2 = pd_op.shape64(%1) : tensor<2xi64>
    pd_op.fetch(%2, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK: %[[ROWS:[0-9]+]] = dist.all_reduce(%{{[0-9]+}}, over = <a = 2>) : tensor<i64>
// CHECK-NEXT: %[[COLUMNS:[0-9]+]] = pd_op.full(shape = [], value = 6.0
// CHECK-NEXT: pd_op.stack([%[[ROWS]], %[[COLUMNS]]])

// -----

// Dropout draws by position in the whole tensor.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 6], dtype = float32) : tensor<8x6xf32>
    %1 = dist.shard_tensor(%0, placement = [a, _]) : tensor<8x6xf32>
    %2, %3 = pd_op.dropout(%1) : tensor<8x6xf32>, tensor<8x6xui8>
    pd_op.fetch(%2, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK: %[[START:[0-9]+]], %[[SIZE:[0-9]+]] = dist.span(over = <a = 2>, size = 8)
// CHECK: pd_op.dropout(%{{[0-9]+}}, offset = [%[[START]], %{{[0-9]+}}]) : tensor<4x6xf32>

// -----

// Each rank looks up its own rows.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "i", shape = [4], dtype = int64) : tensor<4xi64>
    %1 = pd_op.data(name = "w", shape = [10, 6], dtype = float32) : tensor<10x6xf32>
    %2 = dist.shard_tensor(%1, placement = [a, _]) : tensor<10x6xf32>
    %3 = pd_op.embedding(%0, %2) : tensor<4x6xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK: %[[START:[0-9]+]], %[[SIZE:[0-9]+]] = dist.span(over = <a = 2>, size = 10)
// CHECK-NEXT: %[[OWN:[0-9]+]] = pd_op.subtract(%{{[0-9]+}}, %[[START]])
// CHECK-NEXT: pd_op.c_embedding(%{{[0-9]+}}, %[[OWN]]) : tensor<4x6xf32>
// CHECK-NEXT: dist.all_reduce(%{{[0-9]+}}, over = <a = 2>) : tensor<4x6xf32>

// -----

// A table that is already a part keeps its start.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "i", shape = [4], dtype = int64) : tensor<4xi64>
    %1 = pd_op.data(name = "w", shape = [10, 6], dtype = float32) : tensor<10x6xf32>
    %2 = dist.shard_tensor(%1, placement = [a, _]) : tensor<10x6xf32>
    %3 = pd_op.c_embedding(%2, %0, start_index = 20) : tensor<4x6xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK: %[[START:[0-9]+]], %[[SIZE:[0-9]+]] = dist.span(over = <a = 2>, size = 10)
// CHECK-NEXT: %[[OWN:[0-9]+]] = pd_op.subtract(%{{[0-9]+}}, %[[START]])
// CHECK-NEXT: pd_op.c_embedding(%{{[0-9]+}}, %[[OWN]], start_index = 20)

// -----

// Each rank convolves its own groups.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [2, 8, 5, 5], dtype = float32) : tensor<2x8x5x5xf32>
    %1 = pd_op.data(name = "w", shape = [8, 2, 3, 3], dtype = float32) : tensor<8x2x3x3xf32>
    %2 = dist.shard_tensor(%0, placement = [_, a, _, _]) : tensor<2x8x5x5xf32>
    %3 = pd_op.conv2d(%2, %1, groups = 4) : tensor<2x8x3x3xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK: pd_op.conv2d(%{{[0-9]+}}, %{{[0-9]+}}, groups = 2) : tensor<2x4x3x3xf32>

// -----

// A mean is a local sum over the whole count.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 6], dtype = float32) : tensor<8x6xf32>
    %1 = dist.shard_tensor(%0, placement = [a, _]) : tensor<8x6xf32>
    %2 = pd_op.mean(%1) : tensor<f32>
    pd_op.fetch(%2, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK: pd_op.sum(
// CHECK-NEXT: pd_op.full(shape = [], value = 48.0)
// CHECK-NEXT: pd_op.divide(
// CHECK-NEXT: dist.all_reduce(%{{[0-9]+}}, over = <a = 2>) : tensor<f32>

// -----

// A softmax exchanges each row's maximum and sum.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 60], dtype = float32) : tensor<8x60xf32>
    %1 = dist.shard_tensor(%0, placement = [_, a]) : tensor<8x60xf32>
    %2 = pd_op.softmax(%1) : tensor<8x60xf32>
    pd_op.fetch(%2, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK: dist.all_reduce(%{{[0-9]+}}, over = <a = 2>, kind = "max") : tensor<8x1xf32>
// CHECK: dist.all_reduce(%{{[0-9]+}}, over = <a = 2>) : tensor<8x1xf32>
// CHECK-NEXT: pd_op.divide(%{{[0-9]+}}, %{{[0-9]+}}) : tensor<8x30xf32>

// -----

// An argmax takes the first position that holds the maximum.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 60], dtype = float32) : tensor<8x60xf32>
    %1 = dist.shard_tensor(%0, placement = [_, a]) : tensor<8x60xf32>
    %2 = pd_op.argmax(%1, axis = 1) : tensor<8xi64>
    pd_op.fetch(%2, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK: dist.all_reduce(%{{[0-9]+}}, over = <a = 2>, kind = "max") : tensor<8x1xf32>
// CHECK: dist.all_reduce(%{{[0-9]+}}, over = <a = 2>, kind = "min") : tensor<8xi64>

// -----

// Cross entropy exchanges three numbers a row.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 60], dtype = float32) : tensor<8x60xf32>
    %1 = pd_op.data(name = "l", shape = [8, 1], dtype = int64) : tensor<8x1xi64>
    %2 = dist.shard_tensor(%0, placement = [_, a]) : tensor<8x60xf32>
    %3, %4 = pd_op.cross_entropy_with_softmax(%2, %1) : tensor<8x60xf32>, tensor<8x1xf32>
    pd_op.fetch(%4, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NOT: dist.all_gather
// CHECK: dist.all_reduce(%{{[0-9]+}}, over = <a = 2>, kind = "max") : tensor<8x1xf32>
// CHECK-NOT: dist.all_gather
// CHECK: dist.all_reduce(%{{[0-9]+}}, over = <a = 2>) : tensor<8x1xf32>
// CHECK-NOT: dist.all_gather
// CHECK: dist.all_reduce(%{{[0-9]+}}, over = <a = 2>) : tensor<8x1xf32>
// CHECK-NEXT: pd_op.fetch

// -----

// Batch norm uses the whole batch's mean and variance.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 3, 4, 4], dtype = float32) : tensor<8x3x4x4xf32>
    %1 = pd_op.data(name = "m", shape = [3], dtype = float32) : tensor<3xf32>
    %2 = pd_op.data(name = "v", shape = [3], dtype = float32) : tensor<3xf32>
    %3 = dist.shard_tensor(%0, placement = [a, _, _, _]) : tensor<8x3x4x4xf32>
    %4, %5, %6, %7, %8, %9 = pd_op.batch_norm(%3, %1, %2) : tensor<8x3x4x4xf32>, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<?xui8>
    pd_op.fetch(%4, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK: value = 128.0
// CHECK: dist.all_reduce(%{{[0-9]+}}, over = <a = 2>) : tensor<3xf32>
// CHECK: value = 128.0
// CHECK: dist.all_reduce(%{{[0-9]+}}, over = <a = 2>) : tensor<3xf32>
// CHECK: pd_op.multiply(%{{[0-9]+}}, %{{[0-9]+}}) : tensor<4x3x4x4xf32>

// -----

// Layer norm over a split dimension exchanges its statistics.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 60], dtype = float32) : tensor<8x60xf32>
    %1 = dist.shard_tensor(%0, placement = [_, a]) : tensor<8x60xf32>
    %2, %3, %4 = pd_op.layer_norm(%1) : tensor<8x60xf32>, tensor<8xf32>, tensor<8xf32>
    pd_op.fetch(%2, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK: dist.all_reduce(%{{[0-9]+}}, over = <a = 2>) : tensor<8x1xf32>
// CHECK: dist.all_reduce(%{{[0-9]+}}, over = <a = 2>) : tensor<8xf32>
// CHECK: pd_op.multiply(%{{[0-9]+}}, %{{[0-9]+}}) : tensor<8x30xf32>
