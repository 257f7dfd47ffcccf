#loc2 = loc("<stdin>":11:33)
#loc6 = loc("<stdin>":15:19)
#loc10 = loc("here")
#map = affine_map<(d0, d1) -> (d1, d0)>
#set = affine_set<(d0) : (d0 - 1 >= 0, -d0 + 8 >= 0)>
"builtin.module"() <{sym_name = "my model"}> ({
  "func.func"() <{function_type = (tensor<2x3xf32>) -> tensor<2x3xf32>, sym_name = "the body", sym_visibility = "private"}> ({
  ^bb0(%arg1: tensor<2x3xf32> loc("<stdin>":11:33)):
    %16 = "npusim.leaky_relu"(%arg1) <{slope = 2.500000e-01 : f32}> : (tensor<2x3xf32>) -> tensor<2x3xf32> loc(#loc3)
    "func.return"(%16) : (tensor<2x3xf32>) -> () loc(#loc4)
  }) : () -> () loc(#loc1)
  "func.func"() <{arg_attrs = [{acme.pinned}], function_type = (tensor<2x3xf32>) -> (tensor<2x3xf32>, tensor<2x3xi64>, tensor<3x2xf32>, tensor<2x2xf16>, tensor<3xbf16>, tensor<2x5xi1>, tensor<3xi4>, tensor<2xui8>, tensor<2xi8>, tensor<0x3xf32>, tensor<2xi32>), sym_name = "main"}> ({
  ^bb0(%arg0: tensor<2x3xf32> loc("<stdin>":15:19)):
    %0 = "npusim.constant"() {value = dense<"0x0000C03F000000C000000000000080406F12833A0000C0C0"> : tensor<2x3xf32>} : () -> tensor<2x3xf32> loc(#loc7)
    %1 = "arith.constant"() <{value = dense<2.000000e+00> : tensor<2x3xf32>}> : () -> tensor<2x3xf32> loc(#loc8)
    %2 = "npusim.add"(%arg0, %0) {acme.callee = @outer::@inner, acme.few = sparse<0, 1> : tensor<4xi32>, acme.flag, acme.id = distinct[0]<>, acme.kind = !acme.token<i8 -> i4>, acme.map = #map, acme.names = dense<["a]", "b>"]> : tensor<2x!acme.string>, acme.place = #loc10, acme.roots = dense<(1.000000e+00,2.000000e+00)> : tensor<1xcomplex<f32>>, acme.set = #set, acme.sizes = array<i32>, acme.type = memref<4x?xf32, strided<[?, 1]>>, acme.wide = 7 : i128} : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32> loc(#loc27)
    %3 = "npusim.mul"(%2, %1) : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32> loc(#loc28)
    %4 = "npusim.fused"(%3) {body = @"the body"} : (tensor<2x3xf32>) -> tensor<2x3xf32> loc(#loc30)
    %5:2 = "npusim.sort"(%4) <{axis = 1 : index, descending}> : (tensor<2x3xf32>) -> (tensor<2x3xf32>, tensor<2x3xi64>) loc(#loc15)
    %6 = "npusim.transpose"(%5#0) <{perm = array<i64: 1, 0>}> : (tensor<2x3xf32>) -> tensor<3x2xf32, #acme.tiled<8>> loc(#loc16)
    %7 = "npusim.reshape"(%6) {shape = dense<"0x03000000000000000200000000000000"> : tensor<2xindex>} : (tensor<3x2xf32, #acme.tiled<8>>) -> tensor<3x2xf32> loc(#loc17)
    %8 = "npusim.constant"() {value = dense<"0x007C00FC662E0080"> : tensor<2x2xf16>} : () -> tensor<2x2xf16> loc(#loc18)
    %9 = "npusim.constant"() {value = dense<"0x6A3F627FC07F"> : tensor<3xbf16>} : () -> tensor<3xbf16> loc(#loc19)
    %10 = "npusim.constant"() {value = dense<"0x01000001010000000100"> : tensor<2x5xi1>} : () -> tensor<2x5xi1> loc(#loc20)
    %11 = "npusim.constant"() {value = dense<"0x08070F"> : tensor<3xi4>} : () -> tensor<3xi4> loc(#loc21)
    %12 = "npusim.constant"() {value = dense<"0xFF01"> : tensor<2xui8>} : () -> tensor<2xui8> loc(#loc22)
    %13 = "npusim.constant"() {value = dense<"0xFF80"> : tensor<2xi8>} : () -> tensor<2xi8> loc(#loc23)
    %14 = "npusim.constant"() {value = dense<> : tensor<0x3xf32>} : () -> tensor<0x3xf32> loc(#loc24)
    %15 = "npusim.constant"() {value = dense_resource<blob> : tensor<2xi32>} : () -> tensor<2xi32> loc(#loc25)
    "func.return"(%5#0, %5#1, %7, %8, %9, %10, %11, %12, %13, %14, %15) : (tensor<2x3xf32>, tensor<2x3xi64>, tensor<3x2xf32>, tensor<2x2xf16>, tensor<3xbf16>, tensor<2x5xi1>, tensor<3xi4>, tensor<2xui8>, tensor<2xi8>, tensor<0x3xf32>, tensor<2xi32>) -> () loc(#loc26)
  }) {inputs = ["x"], outputs = ["values", "order", "swapped", "halves", "brains", "flags", "nibbles", "bytes", "signless", "nothing", "resource"]} : () -> () loc(#loc5)
}) {acme.target = #acme.chip<"x>1", cores = [2, {a = <3>}]>, npusim.version = 1 : i32} : () -> () loc(#loc)
#loc = loc("<stdin>":10:1)
#loc1 = loc("<stdin>":11:3)
#loc3 = loc("<stdin>":12:10)
#loc4 = loc("<stdin>":13:5)
#loc5 = loc("<stdin>":15:3)
#loc7 = loc("<stdin>":19:10)
#loc8 = loc("<stdin>":20:12)
#loc9 = loc("model.py":12:4)
#loc11 = loc("scale")
#loc12 = loc("shift")
#loc13 = loc("inner")
#loc14 = loc("outer")
#loc15 = loc("model.py":20:2 to :9)
#loc16 = loc(unknown)
#loc17 = loc("<stdin>":30:16)
#loc18 = loc("<stdin>":31:15)
#loc19 = loc("<stdin>":32:15)
#loc20 = loc("<stdin>":33:14)
#loc21 = loc("<stdin>":34:16)
#loc22 = loc("<stdin>":35:14)
#loc23 = loc("<stdin>":36:17)
#loc24 = loc("<stdin>":37:16)
#loc25 = loc("<stdin>":38:17)
#loc26 = loc("<stdin>":39:5)
#loc27 = loc("bias"(#loc9))
#loc28 = loc(fused<"pass">[#loc11, #loc12])
#loc29 = loc(callsite(#loc14 at #loc9))
#loc30 = loc(callsite(#loc13 at #loc29))

{-#
  dialect_resources: {
    builtin: {
      blob: "0x0400000001000000FEFFFFFF"
    }
  }
#-}

