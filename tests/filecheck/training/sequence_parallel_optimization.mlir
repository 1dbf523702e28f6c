// RUN: pirkit-opt %s -p 'auto_parallel_sequence_parallel_optimization' | filecheck %s

// Each rank keeps its own rows of the sum.
// CHECK-LABEL: @own_rows
// CHECK-NOT: all_reduce
// CHECK: dist.reduce_scatter({{.*}}over = <mp = 2>, dim = 0) : tensor<2x6xf32>
// CHECK-NEXT: pd_op.fetch
func.func @own_rows() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %x = pd_op.data(name = "x", shape = [4, 6], dtype = float32) : tensor<4x6xf32>
  %0 = dist.all_reduce(%x, over = <mp = 2>) : tensor<4x6xf32>
  %1 = dist.slice(%0, over = <mp = 2>, dim = 0) : tensor<2x6xf32>
  pd_op.fetch(%1, name = "out0", col = 0)
  func.return
}

// The whole sum has another reader.
// CHECK-LABEL: @whole_is_read
// CHECK-NOT: reduce_scatter
// CHECK: func.return
func.func @whole_is_read() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %x = pd_op.data(name = "x", shape = [4, 6], dtype = float32) : tensor<4x6xf32>
  %0 = dist.all_reduce(%x, over = <mp = 2>) : tensor<4x6xf32>
  %1 = dist.slice(%0, over = <mp = 2>, dim = 0) : tensor<2x6xf32>
  pd_op.fetch(%0, name = "out0", col = 0)
  pd_op.fetch(%1, name = "out1", col = 1)
  func.return
}

// The cut is over another axis than the sum.
// CHECK-LABEL: @other_axis
// CHECK-NOT: reduce_scatter
// CHECK: func.return
func.func @other_axis() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %x = pd_op.data(name = "x", shape = [4, 6], dtype = float32) : tensor<4x6xf32>
  %0 = dist.all_reduce(%x, over = <mp = 2>) : tensor<4x6xf32>
  %1 = dist.slice(%0, over = <dp = 2>, dim = 0) : tensor<2x6xf32>
  pd_op.fetch(%1, name = "out0", col = 0)
  func.return
}
