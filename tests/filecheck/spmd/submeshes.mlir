// RUN: pirkit-opt %s --split-input-file -p spmd-propagate,spmd-lower | filecheck %s

// Shards go straight to their counterparts.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 12], dtype = float32) : tensor<8x12xf32>
    %1 = dist.shard_tensor(%0, placement = [b, _]) {on = #dist.on<a = 0>} : tensor<8x12xf32>
    %2 = dist.reshard(%1, placement = [b, _]) {on = #dist.on<a = 1>} : tensor<8x12xf32>
    %3 = pd_op.tanh(%2) : tensor<8x12xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NEXT: pd_op.data
// CHECK-NEXT: dist.transfer(%{{[0-9]+}}, over = <a = 2>, source = 0, target = 1) : tensor<4x12xf32>
// CHECK-NEXT: pd_op.tanh({{.*}}) {on = #dist.on<a = 1>}

// -----

// A value is cut before it crosses.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 12], dtype = float32) : tensor<8x12xf32>
    %1 = dist.shard_tensor(%0, placement = [_, _]) {on = #dist.on<a = 0>} : tensor<8x12xf32>
    %2 = dist.reshard(%1, placement = [b, _]) {on = #dist.on<a = 1>} : tensor<8x12xf32>
    %3 = pd_op.tanh(%2) : tensor<8x12xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NEXT: pd_op.data
// CHECK-NEXT: dist.slice({{.*}}over = <b = 2>, dim = 0) {on = #dist.on<a = 0>}
// CHECK-NEXT: dist.transfer({{.*}}source = 0, target = 1) : tensor<4x12xf32>

// -----

// To the whole mesh, as copies.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 12], dtype = float32) : tensor<8x12xf32>
    %1 = dist.shard_tensor(%0, placement = [b, _]) {on = #dist.on<a = 1>} : tensor<8x12xf32>
    %2 = dist.reshard(%1, placement = [b, _]) {on = #dist.on<>} : tensor<8x12xf32>
    %3 = pd_op.tanh(%2) : tensor<8x12xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NEXT: pd_op.data
// CHECK-NEXT: dist.transfer({{.*}}source = 1, target = -1) : tensor<4x12xf32>
// CHECK-NEXT: pd_op.tanh(%{{[0-9]+}}) : 

// -----

// To the whole mesh, as shards.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 12], dtype = float32) : tensor<8x12xf32>
    %1 = dist.shard_tensor(%0, placement = [_, _]) {on = #dist.on<a = 1>} : tensor<8x12xf32>
    %2 = dist.reshard(%1, placement = [_, a]) {on = #dist.on<>} : tensor<8x12xf32>
    %3 = pd_op.tanh(%2) : tensor<8x12xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NEXT: pd_op.data
// CHECK-NEXT: dist.transfer({{.*}}source = 1, target = -1, dim = [1]) : tensor<8x6xf32>

// -----

// Only the target gathers.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 12], dtype = float32) : tensor<8x12xf32>
    %1 = dist.shard_tensor(%0, placement = [a, _]) {on = #dist.on<>} : tensor<8x12xf32>
    %2 = dist.reshard(%1, placement = [_, _]) {on = #dist.on<a = 0>} : tensor<8x12xf32>
    %3 = pd_op.tanh(%2) : tensor<8x12xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NEXT: pd_op.data
// CHECK-NEXT: dist.transfer({{.*}}source = -1, target = 0, dim = [0]) : tensor<8x12xf32>

// -----

// Only the target adds up a sum.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 12], dtype = float32) : tensor<8x12xf32>
    %1 = dist.shard_tensor(%0, placement = [_, _] sum(a)) {on = #dist.on<>} : tensor<8x12xf32>
    %2 = dist.reshard(%1, placement = [_, _]) {on = #dist.on<a = 0>} : tensor<8x12xf32>
    %3 = pd_op.tanh(%2) : tensor<8x12xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NEXT: pd_op.data
// CHECK-NEXT: dist.transfer({{.*}}source = -1, target = 0, kind = "sum") : tensor<8x12xf32>

// -----

// What every rank holds is not sent.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 12], dtype = float32) : tensor<8x12xf32>
    %1 = dist.shard_tensor(%0, placement = [b, _]) {on = #dist.on<>} : tensor<8x12xf32>
    %2 = dist.reshard(%1, placement = [b, _]) {on = #dist.on<a = 1>} : tensor<8x12xf32>
    %3 = pd_op.tanh(%2) : tensor<8x12xf32>
    pd_op.fetch(%3, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NEXT: pd_op.data
// CHECK-NEXT: pd_op.tanh({{.*}}) {on = #dist.on<a = 1>}
