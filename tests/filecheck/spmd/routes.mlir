// RUN: pirkit-opt %s --split-input-file -p spmd-propagate,spmd-lower | filecheck %s

// Splitting a whole value sends nothing.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 12], dtype = float32) : tensor<8x12xf32>
    %1 = dist.shard_tensor(%0, placement = [_, _]) : tensor<8x12xf32>
    %2 = dist.reshard(%1, placement = [a, _]) : tensor<8x12xf32>
    %3 = pd_op.tanh(%2) : tensor<8x12xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NEXT: pd_op.data
// CHECK-NEXT: dist.slice(%{{[0-9]+}}, over = <a = 2>, dim = 0) : tensor<4x12xf32>
// CHECK-NEXT: pd_op.tanh

// -----

// Joining shards.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 12], dtype = float32) : tensor<8x12xf32>
    %1 = dist.shard_tensor(%0, placement = [a, _]) : tensor<8x12xf32>
    %2 = dist.reshard(%1, placement = [_, _]) : tensor<8x12xf32>
    %3 = pd_op.tanh(%2) : tensor<8x12xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NEXT: pd_op.data
// CHECK-NEXT: dist.all_gather(%{{[0-9]+}}, over = <a = 2>, dim = 0) : tensor<8x12xf32>
// CHECK-NEXT: pd_op.tanh

// -----

// Uneven shards have a dynamic size, and are not padded.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [5, 12], dtype = float32) : tensor<5x12xf32>
    %1 = dist.shard_tensor(%0, placement = [a, _]) : tensor<5x12xf32>
    %2 = dist.reshard(%1, placement = [_, _]) : tensor<5x12xf32>
    %3 = pd_op.tanh(%2) : tensor<5x12xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NEXT: pd_op.data({{.*}} : tensor<?x12xf32>
// CHECK-NEXT: dist.all_gather(%{{[0-9]+}}, over = <a = 2>, dim = 0) : tensor<5x12xf32>

// -----

// Two axes on one dimension are joined in one message.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 12], dtype = float32) : tensor<8x12xf32>
    %1 = dist.shard_tensor(%0, placement = [[a, b], _]) : tensor<8x12xf32>
    %2 = dist.reshard(%1, placement = [_, _]) : tensor<8x12xf32>
    %3 = pd_op.tanh(%2) : tensor<8x12xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NEXT: pd_op.data
// CHECK-NEXT: dist.all_gather(%{{[0-9]+}}, over = <a = 2, b = 2>, dim = 0) : tensor<8x12xf32>
// CHECK-NEXT: pd_op.tanh

// -----

// A sum that is wanted split is never whole.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 12], dtype = float32) : tensor<8x12xf32>
    %1 = dist.shard_tensor(%0, placement = [_, _] sum(a)) : tensor<8x12xf32>
    %2 = dist.reshard(%1, placement = [_, a]) : tensor<8x12xf32>
    %3 = pd_op.tanh(%2) : tensor<8x12xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NEXT: pd_op.data
// CHECK-NEXT: dist.reduce_scatter(%{{[0-9]+}}, over = <a = 2>, dim = 1) : tensor<8x6xf32>
// CHECK-NEXT: pd_op.tanh

// -----

// A partial value is finished by its own kind of reduction.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 12], dtype = float32) : tensor<8x12xf32>
    %1 = dist.shard_tensor(%0, placement = [_, _] max(a)) : tensor<8x12xf32>
    %2 = dist.reshard(%1, placement = [_, _]) : tensor<8x12xf32>
    %3 = pd_op.tanh(%2) : tensor<8x12xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NEXT: pd_op.data
// CHECK-NEXT: dist.all_reduce(%{{[0-9]+}}, over = <a = 2>, kind = "max") : tensor<8x12xf32>
// CHECK-NEXT: pd_op.tanh

// -----

// An axis moves to another dimension.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 12], dtype = float32) : tensor<8x12xf32>
    %1 = dist.shard_tensor(%0, placement = [a, _]) : tensor<8x12xf32>
    %2 = dist.reshard(%1, placement = [_, a]) : tensor<8x12xf32>
    %3 = pd_op.tanh(%2) : tensor<8x12xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NEXT: pd_op.data
// CHECK-NEXT: dist.all_to_all(%{{[0-9]+}}, over = <a = 2>, split_dim = 1, concat_dim = 0) : tensor<8x6xf32>
// CHECK-NEXT: pd_op.tanh

// -----

// Axes of one size trade places.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 12], dtype = float32) : tensor<8x12xf32>
    %1 = dist.shard_tensor(%0, placement = [a, b]) : tensor<8x12xf32>
    %2 = dist.reshard(%1, placement = [b, a]) : tensor<8x12xf32>
    %3 = pd_op.tanh(%2) : tensor<8x12xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NEXT: pd_op.data
// CHECK-NEXT: dist.permute(%{{[0-9]+}}, over = <a = 2, b = 2>, to = ["b", "a"]) : tensor<4x6xf32>
// CHECK-NEXT: pd_op.tanh

// -----

// A whole value becomes partial without a message. The tanh then needs it finished.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 12], dtype = float32) : tensor<8x12xf32>
    %1 = dist.shard_tensor(%0, placement = [_, _]) : tensor<8x12xf32>
    %2 = dist.reshard(%1, placement = [_, _] sum(a)) : tensor<8x12xf32>
    %3 = pd_op.tanh(%2) : tensor<8x12xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NEXT: pd_op.data
// CHECK-NEXT: dist.to_partial(%{{[0-9]+}}, over = <a = 2>) : tensor<8x12xf32>
// CHECK-NEXT: dist.all_reduce(%{{[0-9]+}}, over = <a = 2>)
// CHECK-NEXT: pd_op.tanh

// -----

// Two steps: the sum is finished while the value is small.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 12], dtype = float32) : tensor<8x12xf32>
    %1 = dist.shard_tensor(%0, placement = [b, _] sum(a)) : tensor<8x12xf32>
    %2 = dist.reshard(%1, placement = [_, _]) : tensor<8x12xf32>
    %3 = pd_op.tanh(%2) : tensor<8x12xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NEXT: pd_op.data
// CHECK-NEXT: dist.reduce_scatter(%{{[0-9]+}}, over = <a = 2>, dim = 0) : tensor<2x12xf32>
// CHECK-NEXT: dist.all_gather(%{{[0-9]+}}, over = <b = 2, a = 2>, dim = 0) : tensor<8x12xf32>
// CHECK-NEXT: pd_op.tanh
