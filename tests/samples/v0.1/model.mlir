"builtin.module"() ({
  "func.func"() <{sym_name = "main", function_type = (tensor<1x4x8x8xf32>) -> tensor<4x16xf32>}> ({
  ^bb0(%image: tensor<1x4x8x8xf32>):
    %filters = "npusim.constant"() {weights = "filters"} : () -> tensor<8x4x3x3xf32>
    %conv = "npusim.conv"(%image, %filters) {strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1]} : (tensor<1x4x8x8xf32>, tensor<8x4x3x3xf32>) -> tensor<1x8x8x8xf32> loc("conv")
    %bias = "npusim.constant"() {value = [-0.19207872450351715, 0.21969051659107208, -0.3511592447757721, -0.43028444051742554, 0.19195562601089478, 0.22631067037582397, -0.28768011927604675, 0.1687193065881729]} : () -> tensor<8x1x1xf32>
    %add = "npusim.add"(%conv, %bias) : (tensor<1x8x8x8xf32>, tensor<8x1x1xf32>) -> tensor<1x8x8x8xf32> loc("add")
    %relu = "npusim.relu"(%add) : (tensor<1x8x8x8xf32>) -> tensor<1x8x8x8xf32> loc("relu")
    %pool = "npusim.pool"(%relu) {kind = "max", window = [2, 2], strides = [2, 2], pads = [0, 0, 0, 0], dilations = [1, 1]} : (tensor<1x8x8x8xf32>) -> tensor<1x8x4x4xf32> loc("pool")
    %reshape = "npusim.reshape"(%pool) {shape = [4, 32]} : (tensor<1x8x4x4xf32>) -> tensor<4x32xf32> loc("reshape")
    %layer_norm = "npusim.layer_norm"(%reshape) {axes = [1]} : (tensor<4x32xf32>) -> tensor<4x32xf32> loc("layer_norm")
    %up = "npusim.constant"() {weights = "up"} : () -> tensor<32x32xf32>
    %matmul = "npusim.matmul"(%layer_norm, %up) {transpose_b = true} : (tensor<4x32xf32>, tensor<32x32xf32>) -> tensor<4x32xf32> loc("matmul")
    %gelu = "npusim.gelu"(%matmul) : (tensor<4x32xf32>) -> tensor<4x32xf32> loc("gelu")
    %reshape.1 = "npusim.reshape"(%gelu) {shape = [1, 2, 4, 16]} : (tensor<4x32xf32>) -> tensor<1x2x4x16xf32> loc("reshape.1")
    %attention = "npusim.attention"(%reshape.1, %reshape.1, %reshape.1) {scale = 0.25, causal = true} : (tensor<1x2x4x16xf32>, tensor<1x2x4x16xf32>, tensor<1x2x4x16xf32>) -> tensor<1x2x4x16xf32> loc("attention")
    %reshape.2 = "npusim.reshape"(%attention) {shape = [4, 32]} : (tensor<1x2x4x16xf32>) -> tensor<4x32xf32> loc("reshape.2")
    %down = "npusim.constant"() {weights = "down"} : () -> tensor<16x32xf32>
    %matmul.1 = "npusim.matmul"(%reshape.2, %down) {transpose_b = true} : (tensor<4x32xf32>, tensor<16x32xf32>) -> tensor<4x16xf32> loc("matmul.1")
    %softmax = "npusim.softmax"(%matmul.1) {axis = 1} : (tensor<4x16xf32>) -> tensor<4x16xf32> loc("softmax")
    "func.return"(%softmax) : (tensor<4x16xf32>) -> ()
  }) {inputs = ["image"], outputs = ["y"]} : () -> ()
}) {npusim.version = 1} : () -> ()
