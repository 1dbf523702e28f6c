// RUN: pirkit-opt %s | filecheck %s
// RUN: pirkit-opt %s --print-op-generic | xdsl-opt | pirkit-opt | filecheck %s

func.func @main() attributes {mesh = #dist.mesh<dp = 2>} {
  // CHECK: pd_op.data(name = "输入 \22x\22", shape = [-1, 4], dtype = float32) : tensor<?x4xf32>
  %x = pd_op.data(name = "输入 \22x\22", shape = [-1, 4], dtype = float32) : tensor<?x4xf32>
  // CHECK: dist.shard_tensor(%x, placement = [dp, _])
  %s = dist.shard_tensor(%x, placement = [dp, _]) : tensor<?x4xf32>
  // CHECK: pd_op.scale(%s, scale = -0.15572864, bias = 0.1 : f64)
  %a = pd_op.scale(%s, scale = -0.155728638, bias = 0.1 : f64, bias_after_scale = true) : tensor<?x4xf32>
  // CHECK: pd_op.clip(%a, min = -inf, max = nan)
  %c = pd_op.clip(%a, min = -inf, max = nan) : tensor<?x4xf32>
  // CHECK: pd_op.split(%c, sections = [1, 3], axis = 1) : [tensor<?x1xf32>, tensor<?x3xf32>]
  %l, %r = pd_op.split(%c, sections = [1, 3], axis = 1) : [tensor<?x1xf32>, tensor<?x3xf32>]
  %n = pd_op.shape64(%r) : tensor<2xi64>
  // CHECK: pd_op.expand(%l, shape = %n) : tensor<?x3xf32>
  %e = pd_op.expand(%l, shape = %n) : tensor<?x3xf32>
  // CHECK: pd_op.add_grad(%e, %r, %r) : none, tensor<?x3xf32>
  %none, %g = pd_op.add_grad(%e, %r, %r) : none, tensor<?x3xf32>
  pd_op.fetch(%g, name = "g")
  func.return
}
