"builtin.module"() ({
  "func.func"() <{sym_name = "main", function_type = (tensor<1x6xf32>) -> tensor<1x2xf32>}> ({
  ^bb0(%x: tensor<1x6xf32>):
    %w = "npusim.constant"() {weights = "w"} : () -> tensor<2x6xi4, {group = 4, scale = f16}>
    %product = "npusim.matmul"(%x, %w) {transpose_b = true} : (tensor<1x6xf32>, tensor<2x6xi4, {group = 4, scale = f16}>) -> tensor<1x2xf32> loc("linear")
    %one = "npusim.constant"() {value = 1.0} : () -> tensor<f32>
    %sum = "npusim.add"(%product, %one) : (tensor<1x2xf32>, tensor<f32>) -> tensor<1x2xf32> loc("bias")
    %y = "npusim.relu"(%sum) : (tensor<1x2xf32>) -> tensor<1x2xf32> loc("activation")
    "func.return"(%y) : (tensor<1x2xf32>) -> ()
  }) {inputs = ["x"], outputs = ["y"]} : () -> ()
}) {npusim.version = 1} : () -> ()
