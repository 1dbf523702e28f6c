builtin.module {
  func.func @main() attributes {ps = {version = 1 : i64, trainers = 2 : i64, servers = 2 : i64, mode = "sync", tables = [["table", {lazy = true}]]}, saved_state = ["head.weight", "table", "up.bias", "up.weight"], mesh = #dist.mesh<trainer = 2>, local} {
    %0, %1, %2 = ps.recv(names = ["up.weight", "up.bias", "head.weight"]) : [tensor<4x6xf32>, tensor<6xf32>, tensor<6x1xf32>]
    %3 = pd_op.data(name = "ids", shape = [2, 2], dtype = int64) {stop_gradient = [true], sharded = #dist.sharded<[4, 2], [trainer, _]>} : tensor<2x2xi64>
    %4 = ps.fake_init(table = "table", shape = [8, 4], dtype = float32) : tensor<8x4xf32>
    %5 = pd_op.data(name = "label", shape = [2, 1], dtype = float32) {stop_gradient = [true], sharded = #dist.sharded<[4, 1], [trainer, _]>} : tensor<2x1xf32>
    %6 = ps.distributed_lookup_table(%4, [%3], table = "table", padding_idx = [-1]) : [tensor<2x2x4xf32>]
    %7 = pd_op.sum(%6, axis = [1]) : tensor<2x4xf32>
    %8 = pd_op.matmul(%7, %0) : tensor<2x6xf32>
    %9 = pd_op.add(%8, %1) : tensor<2x6xf32>
    %10 = pd_op.relu(%9) : tensor<2x6xf32>
    %11 = pd_op.matmul(%10, %2) : tensor<2x1xf32>
    %12 = pd_op.subtract(%11, %5) : tensor<2x1xf32>
    %13 = pd_op.multiply(%12, %12) : tensor<2x1xf32>
    %14 = pd_op.sum(%13) : tensor<f32>
    %15 = pd_op.full(shape = [], value = 4.0) : tensor<f32>
    %16 = pd_op.divide(%14, %15) : tensor<f32>
    %17 = dist.all_reduce(%16, over = <trainer = 2>) : tensor<f32>
    %18 = pd_op.full_like(%16, value = 1.0) {op_role = 1 : i32} : tensor<f32>
    %19 = pd_op.full(shape = [], value = 4.0) {op_role = 1 : i32} : tensor<f32>
    %20 = pd_op.divide(%18, %19) {op_role = 1 : i32} : tensor<f32>
    %21 = pd_op.sum_grad(%13, %20) {op_role = 1 : i32} : tensor<2x1xf32>
    %22, %23 = pd_op.multiply_grad(%12, %12, %21) {op_role = 1 : i32} : tensor<2x1xf32>, tensor<2x1xf32>
    %24 = pd_op.add_n([%22, %23]) {op_role = 1 : i32} : tensor<2x1xf32>
    %25, %26 = pd_op.subtract_grad(%11, %5, %24) {op_role = 1 : i32} : tensor<2x1xf32>, none
    %27, %28 = pd_op.matmul_grad(%10, %2, %25) {op_role = 1 : i32} : tensor<2x6xf32>, tensor<6x1xf32>
    %29 = pd_op.relu_grad(%10, %27) {op_role = 1 : i32} : tensor<2x6xf32>
    %30, %31 = pd_op.add_grad(%8, %1, %29) {op_role = 1 : i32} : tensor<2x6xf32>, tensor<6xf32>
    %32, %33 = pd_op.matmul_grad(%7, %0, %30) {op_role = 1 : i32} : tensor<2x4xf32>, tensor<4x6xf32>
    %34 = pd_op.sum_grad(%6, %32, axis = [1]) {op_role = 1 : i32} : tensor<2x2x4xf32>
    %35 = ps.distributed_push_sparse(%4, [%3], [%34], table = "table", gradient = "table@GRAD", padding_idx = [-1]) {op_role = 1 : i32} : none
    pd_op.fetch(%17, name = "loss")
    ps.send([%33, %31, %28], names = ["up.weight@GRAD", "up.bias@GRAD", "head.weight@GRAD"])
    ps.send_barrier()
    func.return
  }
  func.func @server() attributes {mesh = #dist.mesh<server = 2>, local} {
    %0, %1, %2, %3 = ps.listen_and_serv(names = ["head.weight@GRAD", "up.bias@GRAD", "up.weight@GRAD", "table@GRAD"], split = ["head.weight@GRAD", "up.bias@GRAD", "up.weight@GRAD", "table@GRAD"], fanin = 2, distributed_mode = "sync", max_merge_var_num = 1, send_queue_size = 1) : [tensor<3x1xf32>, tensor<3xf32>, tensor<2x6xf32>, tensor<?x4xf32>]
    ps.sparse_table(table = "table", rows = 8, state = ["table", "table_velocity_0"], inputs = ["table@GRAD"], lazy = true)
    %4 = pd_op.data(name = "learning_rate_0", shape = [], dtype = float32, persistable = true, initial = [0.1 : f64]) {op_role = 2 : i32, stop_gradient = [true]} : tensor<f32>
    %5 = pd_op.data(name = "table_velocity_0", shape = [-1, 4], dtype = float32, persistable = true, initial = [0.0]) {op_role = 2 : i32, stop_gradient = [true], sharded = #dist.sharded<[8, 4], [server, _]>} : tensor<?x4xf32>
    %6 = pd_op.data(name = "up.weight_velocity_0", shape = [2, 6], dtype = float32, persistable = true, initial = [0.0]) {op_role = 2 : i32, stop_gradient = [true], sharded = #dist.sharded<[4, 6], [server, _]>} : tensor<2x6xf32>
    %7 = pd_op.data(name = "up.bias_velocity_0", shape = [3], dtype = float32, persistable = true, initial = [0.0]) {op_role = 2 : i32, stop_gradient = [true], sharded = #dist.sharded<[6], [server]>} : tensor<3xf32>
    %8 = pd_op.data(name = "head.weight_velocity_0", shape = [3, 1], dtype = float32, persistable = true, initial = [0.0]) {op_role = 2 : i32, stop_gradient = [true], sharded = #dist.sharded<[6, 1], [server, _]>} : tensor<3x1xf32>
    %9 = pd_op.parameter(name = "table", shape = [-1, 4], dtype = float32) {sharded = #dist.sharded<[8, 4], [server, _]>} : tensor<?x4xf32>
    %10 = pd_op.parameter(name = "up.weight", shape = [2, 6], dtype = float32) {sharded = #dist.sharded<[4, 6], [server, _]>} : tensor<2x6xf32>
    %11 = pd_op.parameter(name = "up.bias", shape = [3], dtype = float32) {sharded = #dist.sharded<[6], [server]>} : tensor<3xf32>
    %12 = pd_op.parameter(name = "head.weight", shape = [3, 1], dtype = float32) {sharded = #dist.sharded<[6, 1], [server, _]>} : tensor<3x1xf32>
    %13, %14, %15 = pd_op.momentum(%9, %3, %5, %4, mu = 0.9) {op_role = 2 : i32} : tensor<?x4xf32>, tensor<?x4xf32>, none
    pd_op.write_back(%13, name = "table") {op_role = 2 : i32, sharded = #dist.sharded<[8, 4], [server, _]>}
    pd_op.write_back(%14, name = "table_velocity_0") {op_role = 2 : i32, sharded = #dist.sharded<[8, 4], [server, _]>}
    %16, %17, %18 = pd_op.momentum(%10, %2, %6, %4, mu = 0.9) {op_role = 2 : i32} : tensor<2x6xf32>, tensor<2x6xf32>, none
    pd_op.write_back(%16, name = "up.weight") {op_role = 2 : i32, sharded = #dist.sharded<[4, 6], [server, _]>}
    pd_op.write_back(%17, name = "up.weight_velocity_0") {op_role = 2 : i32, sharded = #dist.sharded<[4, 6], [server, _]>}
    %19, %20, %21 = pd_op.momentum(%11, %1, %7, %4, mu = 0.9) {op_role = 2 : i32} : tensor<3xf32>, tensor<3xf32>, none
    pd_op.write_back(%19, name = "up.bias") {op_role = 2 : i32, sharded = #dist.sharded<[6], [server]>}
    pd_op.write_back(%20, name = "up.bias_velocity_0") {op_role = 2 : i32, sharded = #dist.sharded<[6], [server]>}
    %22, %23, %24 = pd_op.momentum(%12, %0, %8, %4, mu = 0.9) {op_role = 2 : i32} : tensor<3x1xf32>, tensor<3x1xf32>, none
    pd_op.write_back(%22, name = "head.weight") {op_role = 2 : i32, sharded = #dist.sharded<[6, 1], [server, _]>}
    pd_op.write_back(%23, name = "head.weight_velocity_0") {op_role = 2 : i32, sharded = #dist.sharded<[6, 1], [server, _]>}
    func.return
  }
}
