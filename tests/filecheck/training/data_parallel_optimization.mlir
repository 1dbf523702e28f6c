// RUN: pirkit-opt %s -p 'auto_parallel_data_parallel_optimization' | filecheck %s

// One message and one scale, with other work between the start and the wait.
// CHECK-LABEL: @means
// CHECK: dist.all_reduce_start({{.*}}) : tensor<10xf32>
// CHECK-NEXT: pd_op.relu
// CHECK-NEXT: dist.wait
// CHECK-NEXT: pd_op.scale({{.*}}) : tensor<10xf32>
// CHECK-NOT: pd_op.scale
// CHECK: func.return
func.func @means() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %a = pd_op.data(name = "a", shape = [2, 3], dtype = float32) : tensor<2x3xf32>
  %b = pd_op.data(name = "b", shape = [4], dtype = float32) : tensor<4xf32>
  %0 = dist.all_reduce(%a, over = <dp = 2>) : tensor<2x3xf32>
  %1 = pd_op.scale(%0, scale = 0.5) : tensor<2x3xf32>
  %2 = dist.all_reduce(%b, over = <dp = 2>) : tensor<4xf32>
  %3 = pd_op.scale(%2, scale = 0.5) : tensor<4xf32>
  %4 = pd_op.relu(%b) : tensor<4xf32>
  pd_op.fetch(%1, name = "out0", col = 0)
  pd_op.fetch(%3, name = "out1", col = 1)
  pd_op.fetch(%4, name = "out2", col = 2)
  func.return
}

// Reduce-scatters and all-gathers share messages too, whichever dimension they cut.
// CHECK-LABEL: @sharded
// CHECK: dist.reduce_scatter({{.*}}) : tensor<1x9xf32>
// CHECK-NOT: reduce_scatter
// CHECK: dist.all_gather({{.*}}) : tensor<2x9xf32>
// CHECK-NOT: all_gather
// CHECK: func.return
func.func @sharded() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %a = pd_op.data(name = "a", shape = [3, 4], dtype = float32) : tensor<3x4xf32>
  %b = pd_op.data(name = "b", shape = [6], dtype = float32) : tensor<6xf32>
  %0 = dist.reduce_scatter(%a, over = <dp = 2>, dim = 1) : tensor<3x2xf32>
  %1 = dist.reduce_scatter(%b, over = <dp = 2>, dim = 0) : tensor<3xf32>
  %2 = dist.all_gather(%0, over = <dp = 2>, dim = 1) : tensor<3x4xf32>
  %3 = dist.all_gather(%1, over = <dp = 2>, dim = 0) : tensor<6xf32>
  pd_op.fetch(%2, name = "out0", col = 0)
  pd_op.fetch(%3, name = "out1", col = 1)
  func.return
}

// A size that is not known cannot be held to a limit.
// CHECK-LABEL: @dynamic
// CHECK-NOT: concat
// CHECK: func.return
func.func @dynamic() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
  %a = pd_op.data(name = "a", shape = [-1], dtype = float32) : tensor<?xf32>
  %0 = dist.all_reduce(%a, over = <dp = 2>) : tensor<?xf32>
  %1 = dist.all_reduce(%a, over = <dp = 2>) : tensor<?xf32>
  pd_op.fetch(%0, name = "out0", col = 0)
  pd_op.fetch(%1, name = "out1", col = 1)
  func.return
}
