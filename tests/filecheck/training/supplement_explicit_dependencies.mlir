// RUN: pirkit-opt %s -p 'auto_parallel_supplement_explicit_dependencies' | filecheck %s

// Nothing else would keep the second after the first.
// CHECK-LABEL: @independent
// CHECK: [[FIRST:%.*]] = dist.all_reduce
// CHECK-NEXT: [[HELD:%.*]] = pd_op.depend({{.*}}[[FIRST]]
// CHECK-NEXT: dist.all_reduce([[HELD]],
func.func @independent() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %a = pd_op.data(name = "a", shape = [2, 3], dtype = float32) : tensor<2x3xf32>
  %b = pd_op.data(name = "b", shape = [4], dtype = float32) : tensor<4xf32>
  %0 = dist.all_reduce(%a, over = <dp = 2>) : tensor<2x3xf32>
  %1 = dist.all_reduce(%b, over = <mp = 2>) : tensor<4xf32>
  pd_op.fetch(%0, name = "out0", col = 0)
  pd_op.fetch(%1, name = "out1", col = 1)
  func.return
}

// The second reads the first.
// CHECK-LABEL: @ordered_already
// CHECK-NOT: pd_op.depend
// CHECK: func.return
func.func @ordered_already() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %a = pd_op.data(name = "a", shape = [2, 3], dtype = float32) : tensor<2x3xf32>
  %b = pd_op.data(name = "b", shape = [4], dtype = float32) : tensor<4xf32>
  %0 = dist.all_reduce(%b, over = <dp = 2>) : tensor<4xf32>
  %1 = dist.all_reduce(%0, over = <mp = 2>) : tensor<4xf32>
  pd_op.fetch(%1, name = "out0", col = 0)
  func.return
}
