builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<dp = 2, mp = 2>, local} {
    %0 = pd_op.data(name = "learning_rate_0", shape = [], dtype = float32, persistable = true, initial = [0.1 : f64]) {op_role = 2 : i32, stop_gradient = [true]} : tensor<f32>
    %1 = pd_op.data(name = "table_velocity_0", shape = [4, 4], dtype = float32, persistable = true, initial = [0.0]) {op_role = 2 : i32, stop_gradient = [true], sharded = #dist.sharded<[8, 4], [dp, _]>} : tensor<4x4xf32>
    %2 = pd_op.data(name = "up.weight_velocity_0", shape = [2, 3], dtype = float32, persistable = true, initial = [0.0]) {op_role = 2 : i32, stop_gradient = [true], sharded = #dist.sharded<[4, 6], [dp, mp]>} : tensor<2x3xf32>
    %3 = pd_op.data(name = "up.bias_velocity_0", shape = [-1], dtype = float32, persistable = true, initial = [0.0]) {op_role = 2 : i32, stop_gradient = [true], sharded = #dist.sharded<[6], [[mp, dp]]>} : tensor<?xf32>
    %4 = pd_op.data(name = "head.weight_velocity_0", shape = [-1, 1], dtype = float32, persistable = true, initial = [0.0]) {op_role = 2 : i32, stop_gradient = [true], sharded = #dist.sharded<[6, 1], [[mp, dp], _]>} : tensor<?x1xf32>
    %5 = pd_op.data(name = "ids", shape = [2, 2], dtype = int64) {stop_gradient = [true], sharded = #dist.sharded<[4, 2], [dp, _]>} : tensor<2x2xi64>
    %6 = pd_op.parameter(name = "table", shape = [8, 4], dtype = float32) : tensor<8x4xf32>
    %7 = pd_op.parameter(name = "up.weight", shape = [4, 3], dtype = float32) {sharded = #dist.sharded<[4, 6], [_, mp]>} : tensor<4x3xf32>
    %8 = pd_op.parameter(name = "up.bias", shape = [3], dtype = float32) {sharded = #dist.sharded<[6], [mp]>} : tensor<3xf32>
    %9 = pd_op.parameter(name = "head.weight", shape = [3, 1], dtype = float32) {sharded = #dist.sharded<[6, 1], [mp, _]>} : tensor<3x1xf32>
    %10 = pd_op.data(name = "label", shape = [2, 1], dtype = float32) {stop_gradient = [true], sharded = #dist.sharded<[4, 1], [dp, _]>} : tensor<2x1xf32>
    %11 = pd_op.embedding(%5, %6) : tensor<2x2x4xf32>
    %12 = pd_op.sum(%11, axis = [1]) : tensor<2x4xf32>
    %13 = pd_op.matmul(%12, %7) : tensor<2x3xf32>
    %14 = pd_op.add(%13, %8) : tensor<2x3xf32>
    %15 = pd_op.relu(%14) : tensor<2x3xf32>
    %16 = pd_op.matmul(%15, %9) : tensor<2x1xf32>
    %17 = dist.all_reduce(%16, over = <mp = 2>) : tensor<2x1xf32>
    %18 = pd_op.subtract(%17, %10) : tensor<2x1xf32>
    %19 = pd_op.multiply(%18, %18) : tensor<2x1xf32>
    %20 = pd_op.sum(%19) : tensor<f32>
    %21 = pd_op.full(shape = [], value = 4.0) : tensor<f32>
    %22 = pd_op.divide(%20, %21) : tensor<f32>
    %23 = dist.all_reduce(%22, over = <dp = 2>) : tensor<f32>
    %24 = pd_op.full_like(%22, value = 1.0) {op_role = 1 : i32} : tensor<f32>
    %25 = pd_op.full(shape = [], value = 4.0) {op_role = 1 : i32} : tensor<f32>
    %26 = pd_op.divide(%24, %25) {op_role = 1 : i32} : tensor<f32>
    %27 = pd_op.sum_grad(%19, %26) {op_role = 1 : i32} : tensor<2x1xf32>
    %28, %29 = pd_op.multiply_grad(%18, %18, %27) {op_role = 1 : i32} : tensor<2x1xf32>, tensor<2x1xf32>
    %30 = pd_op.add_n([%28, %29]) {op_role = 1 : i32} : tensor<2x1xf32>
    %31, %32 = pd_op.subtract_grad(%16, %10, %30) {op_role = 1 : i32} : tensor<2x1xf32>, none
    %33, %34 = pd_op.matmul_grad(%15, %9, %31) {op_role = 1 : i32} : tensor<2x3xf32>, tensor<3x1xf32>
    %35 = dist.reduce_scatter(%34, over = <dp = 2>, dim = 0) {op_role = 1 : i32} : tensor<?x1xf32>
    %36 = pd_op.relu_grad(%15, %33) {op_role = 1 : i32} : tensor<2x3xf32>
    %37, %38 = pd_op.add_grad(%13, %8, %36) {op_role = 1 : i32} : tensor<2x3xf32>, tensor<3xf32>
    %39 = dist.reduce_scatter(%38, over = <dp = 2>, dim = 0) {op_role = 1 : i32} : tensor<?xf32>
    %40, %41 = pd_op.matmul_grad(%12, %7, %37) {op_role = 1 : i32} : tensor<2x4xf32>, tensor<4x3xf32>
    %42 = dist.all_reduce(%40, over = <mp = 2>) {op_role = 1 : i32} : tensor<2x4xf32>
    %43 = dist.reduce_scatter(%41, over = <dp = 2>, dim = 0) {op_role = 1 : i32} : tensor<2x3xf32>
    %44 = pd_op.sum_grad(%11, %42, axis = [1]) {op_role = 1 : i32} : tensor<2x2x4xf32>
    %45 = pd_op.embedding_grad(%5, %6, %44) {op_role = 1 : i32} : tensor<8x4xf32>
    %46 = dist.reduce_scatter(%45, over = <dp = 2>, dim = 0) {op_role = 1 : i32} : tensor<4x4xf32>
    %47 = dist.slice(%6, over = <dp = 2>, dim = 0) {op_role = 2 : i32} : tensor<4x4xf32>
    %48, %49, %50 = pd_op.momentum(%47, %46, %1, %0, mu = 0.9) {op_role = 2 : i32} : tensor<4x4xf32>, tensor<4x4xf32>, none
    %51 = dist.all_gather(%48, over = <dp = 2>, dim = 0) {op_role = 2 : i32} : tensor<8x4xf32>
    pd_op.write_back(%51, name = "table") {op_role = 2 : i32}
    pd_op.write_back(%49, name = "table_velocity_0") {op_role = 2 : i32, sharded = #dist.sharded<[8, 4], [dp, _]>}
    %52 = dist.slice(%7, over = <dp = 2>, dim = 0) {op_role = 2 : i32} : tensor<2x3xf32>
    %53, %54, %55 = pd_op.momentum(%52, %43, %2, %0, mu = 0.9) {op_role = 2 : i32} : tensor<2x3xf32>, tensor<2x3xf32>, none
    %56 = dist.all_gather(%53, over = <dp = 2>, dim = 0) {op_role = 2 : i32} : tensor<4x3xf32>
    pd_op.write_back(%56, name = "up.weight") {op_role = 2 : i32, sharded = #dist.sharded<[4, 6], [_, mp]>}
    pd_op.write_back(%54, name = "up.weight_velocity_0") {op_role = 2 : i32, sharded = #dist.sharded<[4, 6], [dp, mp]>}
    %57 = dist.slice(%8, over = <dp = 2>, dim = 0) {op_role = 2 : i32} : tensor<?xf32>
    %58, %59, %60 = pd_op.momentum(%57, %39, %3, %0, mu = 0.9) {op_role = 2 : i32} : tensor<?xf32>, tensor<?xf32>, none
    %61 = dist.all_gather(%58, over = <dp = 2>, dim = 0) {op_role = 2 : i32} : tensor<3xf32>
    pd_op.write_back(%61, name = "up.bias") {op_role = 2 : i32, sharded = #dist.sharded<[6], [mp]>}
    pd_op.write_back(%59, name = "up.bias_velocity_0") {op_role = 2 : i32, sharded = #dist.sharded<[6], [[mp, dp]]>}
    %62 = dist.slice(%9, over = <dp = 2>, dim = 0) {op_role = 2 : i32} : tensor<?x1xf32>
    %63, %64, %65 = pd_op.momentum(%62, %35, %4, %0, mu = 0.9) {op_role = 2 : i32} : tensor<?x1xf32>, tensor<?x1xf32>, none
    %66 = dist.all_gather(%63, over = <dp = 2>, dim = 0) {op_role = 2 : i32} : tensor<3x1xf32>
    pd_op.write_back(%66, name = "head.weight") {op_role = 2 : i32, sharded = #dist.sharded<[6, 1], [mp, _]>}
    pd_op.write_back(%64, name = "head.weight_velocity_0") {op_role = 2 : i32, sharded = #dist.sharded<[6, 1], [[mp, dp], _]>}
    pd_op.fetch(%23, name = "loss")
    func.return
  }
}
