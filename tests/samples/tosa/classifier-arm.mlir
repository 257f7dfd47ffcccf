"builtin.module"() ({
  "func.func"() <{arg_attrs = [{tosa.tensor_name = "TosaInput_0"}], function_type = (tensor<1x16x16x3xi8>) -> (tensor<1x5xi16>, tensor<1xi32>), res_attrs = [{tosa.tensor_name = "TosaOutput_0"}, {tosa.tensor_name = "TosaOutput_1"}], sym_name = "main"}> ({
  ^bb0(%arg0: tensor<1x16x16x3xi8>):
    %0 = "tosa.const"() <{values = dense<"0x592302C5CE8A9384AC502669001B783A210B0F6FC7502B80E45B0D88433A58AC965C850A94CCFBECE787819F822B0625C11D43E2F57F4E7BE12F7326573034E360A214385806E0CFECFC3863926F08DB2C12C1D2381801D642E4D463C3BA361F8C95E055E649D1BD4A60948E2BD612A65CF3654B34BB448D11E77FB272971F1466CC662C63B342718CDD229B0221436DE8F0F974B2FF8CEC721ED97E1A7284F55541E8FFEB07BA4993EAC83C3F366C6EAF9DA13A786D2B775F839E5D957B5375DCA60478DE63E252BAFAD3BB644DA36C78C4ED0928F1A66E"> : tensor<8x3x3x3xi8>}> : () -> tensor<8x3x3x3xi8>
    %1 = "tosa.const"() <{values = dense<[383, -919, 627, 463, -633, 228, 3, -943]> : tensor<8xi32>}> : () -> tensor<8xi32>
    %2 = "tosa.const"() <{values = dense<-3> : tensor<1xi8>}> : () -> tensor<1xi8>
    %3 = "tosa.const"() <{values = dense<0> : tensor<1xi8>}> : () -> tensor<1xi8>
    %4 = "tosa.conv2d"(%arg0, %0, %1, %2, %3) <{acc_type = i32, dilation = array<i64: 1, 1>, local_bound = false, pad = array<i64: 0, 1, 0, 1>, stride = array<i64: 2, 2>}> : (tensor<1x16x16x3xi8>, tensor<8x3x3x3xi8>, tensor<8xi32>, tensor<1xi8>, tensor<1xi8>) -> tensor<1x8x8x8xi32>
    %5 = "tosa.const"() <{values = dense<[1340546317, 1134677812, 1383131754, 1113539992, 1571316708, 1244828574, 1474793945, 1246164507]> : tensor<8xi32>}> : () -> tensor<8xi32>
    %6 = "tosa.const"() <{values = dense<[39, 40, 39, 39, 39, 40, 39, 40]> : tensor<8xi8>}> : () -> tensor<8xi8>
    %7 = "tosa.const"() <{values = dense<0> : tensor<1xi32>}> : () -> tensor<1xi32>
    %8 = "tosa.const"() <{values = dense<-20> : tensor<1xi8>}> : () -> tensor<1xi8>
    %9 = "tosa.rescale"(%4, %5, %6, %7, %8) <{input_unsigned = false, output_unsigned = false, per_channel = true, rounding_mode = #tosa.rounding_mode<DOUBLE_ROUND>, scale32 = true}> : (tensor<1x8x8x8xi32>, tensor<8xi32>, tensor<8xi8>, tensor<1xi32>, tensor<1xi8>) -> tensor<1x8x8x8xi8>
    %10 = "tosa.clamp"(%9) <{max_val = 110 : i8, min_val = -20 : i8, nan_mode = #tosa.nan_mode<PROPAGATE>}> : (tensor<1x8x8x8xi8>) -> tensor<1x8x8x8xi8>
    %11 = "tosa.const"() <{values = dense<[[[[38], [-40], [-71], [-18], [95], [119], [-92], [15]], [[66], [-62], [-59], [-67], [-75], [99], [-73], [-71]], [[-96], [-97], [71], [-55], [77], [22], [91], [13]]], [[[67], [79], [-113], [15], [-12], [-55], [-13], [-23]], [[-3], [81], [83], [32], [53], [117], [35], [-34]], [[-107], [13], [-69], [24], [-122], [89], [113], [-91]]], [[[81], [-24], [-118], [104], [112], [-117], [23], [82]], [[74], [-22], [92], [84], [-99], [-126], [-102], [-35]], [[-100], [-108], [-62], [39], [6], [-58], [115], [51]]]]> : tensor<3x3x8x1xi8>}> : () -> tensor<3x3x8x1xi8>
    %12 = "tosa.const"() <{values = dense<[268, 886, 570, -746, -926, 728, -185, -881]> : tensor<8xi32>}> : () -> tensor<8xi32>
    %13 = "tosa.const"() <{values = dense<-20> : tensor<1xi8>}> : () -> tensor<1xi8>
    %14 = "tosa.const"() <{values = dense<0> : tensor<1xi8>}> : () -> tensor<1xi8>
    %15 = "tosa.depthwise_conv2d"(%10, %11, %12, %13, %14) <{acc_type = i32, dilation = array<i64: 1, 1>, local_bound = false, pad = array<i64: 1, 1, 1, 1>, stride = array<i64: 1, 1>}> : (tensor<1x8x8x8xi8>, tensor<3x3x8x1xi8>, tensor<8xi32>, tensor<1xi8>, tensor<1xi8>) -> tensor<1x8x8x8xi32>
    %16 = "tosa.const"() <{values = dense<1099511627> : tensor<1xi32>}> : () -> tensor<1xi32>
    %17 = "tosa.const"() <{values = dense<38> : tensor<1xi8>}> : () -> tensor<1xi8>
    %18 = "tosa.const"() <{values = dense<0> : tensor<1xi32>}> : () -> tensor<1xi32>
    %19 = "tosa.const"() <{values = dense<5> : tensor<1xi8>}> : () -> tensor<1xi8>
    %20 = "tosa.rescale"(%15, %16, %17, %18, %19) <{input_unsigned = false, output_unsigned = false, per_channel = false, rounding_mode = #tosa.rounding_mode<DOUBLE_ROUND>, scale32 = true}> : (tensor<1x8x8x8xi32>, tensor<1xi32>, tensor<1xi8>, tensor<1xi32>, tensor<1xi8>) -> tensor<1x8x8x8xi8>
    %21 = "tosa.const"() <{values = dense<[[[[-6, -31, -18, -18, -48, -3, -3, 121]]], [[[49, 70, -126, -49, 123, -59, 2, 92]]], [[[35, 97, -86, 2, 34, -40, 18, 126]]], [[[60, -48, -112, -82, -59, 97, -59, 79]]], [[[-58, 42, 6, 117, 16, 108, 118, 63]]], [[[32, 92, 127, -65, 16, -92, -102, 43]]], [[[-116, 54, 82, -86, 46, -27, 100, 105]]], [[[19, 15, 53, 20, 62, -79, 72, 6]]]]> : tensor<8x1x1x8xi8>}> : () -> tensor<8x1x1x8xi8>
    %22 = "tosa.const"() <{values = dense<[503, 46, -387, -822, 50, 962, -928, 142]> : tensor<8xi32>}> : () -> tensor<8xi32>
    %23 = "tosa.const"() <{values = dense<5> : tensor<1xi8>}> : () -> tensor<1xi8>
    %24 = "tosa.const"() <{values = dense<0> : tensor<1xi8>}> : () -> tensor<1xi8>
    %25 = "tosa.conv2d"(%20, %21, %22, %23, %24) <{acc_type = i32, dilation = array<i64: 1, 1>, local_bound = false, pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 1, 1>}> : (tensor<1x8x8x8xi8>, tensor<8x1x1x8xi8>, tensor<8xi32>, tensor<1xi8>, tensor<1xi8>) -> tensor<1x8x8x8xi32>
    %26 = "tosa.const"() <{values = dense<[1110081589, 1186908399, 1356466709, 2072365060, 1626752142, 1408761998, 1104343954, 1421295907]> : tensor<8xi32>}> : () -> tensor<8xi32>
    %27 = "tosa.const"() <{values = dense<[39, 38, 38, 39, 39, 39, 38, 39]> : tensor<8xi8>}> : () -> tensor<8xi8>
    %28 = "tosa.const"() <{values = dense<0> : tensor<1xi32>}> : () -> tensor<1xi32>
    %29 = "tosa.const"() <{values = dense<1> : tensor<1xi8>}> : () -> tensor<1xi8>
    %30 = "tosa.rescale"(%25, %26, %27, %28, %29) <{input_unsigned = false, output_unsigned = false, per_channel = true, rounding_mode = #tosa.rounding_mode<SINGLE_ROUND>, scale32 = true}> : (tensor<1x8x8x8xi32>, tensor<8xi32>, tensor<8xi8>, tensor<1xi32>, tensor<1xi8>) -> tensor<1x8x8x8xi8>
    %31 = "tosa.const"() <{values = dense<1073741824> : tensor<1xi32>}> : () -> tensor<1xi32>
    %32 = "tosa.const"() <{values = dense<12> : tensor<1xi8>}> : () -> tensor<1xi8>
    %33 = "tosa.const"() <{values = dense<1> : tensor<1xi8>}> : () -> tensor<1xi8>
    %34 = "tosa.const"() <{values = dense<0> : tensor<1xi32>}> : () -> tensor<1xi32>
    %35 = "tosa.rescale"(%30, %31, %32, %33, %34) <{input_unsigned = false, output_unsigned = false, per_channel = false, rounding_mode = #tosa.rounding_mode<DOUBLE_ROUND>, scale32 = true}> : (tensor<1x8x8x8xi8>, tensor<1xi32>, tensor<1xi8>, tensor<1xi8>, tensor<1xi32>) -> tensor<1x8x8x8xi32>
    %36 = "tosa.const"() <{values = dense<1518500249> : tensor<1xi32>}> : () -> tensor<1xi32>
    %37 = "tosa.const"() <{values = dense<13> : tensor<1xi8>}> : () -> tensor<1xi8>
    %38 = "tosa.const"() <{values = dense<-20> : tensor<1xi8>}> : () -> tensor<1xi8>
    %39 = "tosa.const"() <{values = dense<0> : tensor<1xi32>}> : () -> tensor<1xi32>
    %40 = "tosa.rescale"(%10, %36, %37, %38, %39) <{input_unsigned = false, output_unsigned = false, per_channel = false, rounding_mode = #tosa.rounding_mode<DOUBLE_ROUND>, scale32 = true}> : (tensor<1x8x8x8xi8>, tensor<1xi32>, tensor<1xi8>, tensor<1xi8>, tensor<1xi32>) -> tensor<1x8x8x8xi32>
    %41 = "tosa.add"(%35, %40) : (tensor<1x8x8x8xi32>, tensor<1x8x8x8xi32>) -> tensor<1x8x8x8xi32>
    %42 = "tosa.const"() <{values = dense<1744298739> : tensor<1xi32>}> : () -> tensor<1xi32>
    %43 = "tosa.const"() <{values = dense<49> : tensor<1xi8>}> : () -> tensor<1xi8>
    %44 = "tosa.const"() <{values = dense<0> : tensor<1xi32>}> : () -> tensor<1xi32>
    %45 = "tosa.const"() <{values = dense<-7> : tensor<1xi8>}> : () -> tensor<1xi8>
    %46 = "tosa.rescale"(%41, %42, %43, %44, %45) <{input_unsigned = false, output_unsigned = false, per_channel = false, rounding_mode = #tosa.rounding_mode<DOUBLE_ROUND>, scale32 = true}> : (tensor<1x8x8x8xi32>, tensor<1xi32>, tensor<1xi8>, tensor<1xi32>, tensor<1xi8>) -> tensor<1x8x8x8xi8>
    %47 = "tosa.const"() <{values = dense<"0x87888888888889898989898A8A8A8A8B8B8B8C8C8C8C8D8D8D8E8E8E8F8F90909091919292939394949595969697979898999A9A9B9C9C9D9E9F9FA0A1A2A2A3A4A5A6A7A8A9AAABACADAEAFB0B1B2B3B4B6B7B8B9BBBCBDBEC0C1C2C4C5C7C8CACBCDCED0D1D3D4D6D8D9DBDDDEE0E2E3E5E7E9EAECEEF0F2F3F5F7F9FBFCFE0002040507090B0D0E1012141617191B1D1E2022232527282A2C2D2F303233353638393B3C3E3F40424344454748494A4C4D4E4F505152535455565758595A5B5C5D5E5E5F6061616263646465666667686869696A6A6B6B6C6C6D6D6E6E6F6F7070707171727272737373747474747575757676767677777777777878787878"> : tensor<256xi8>}> : () -> tensor<256xi8>
    %48 = "tosa.table"(%46, %47) : (tensor<1x8x8x8xi8>, tensor<256xi8>) -> tensor<1x8x8x8xi8>
    %49 = "tosa.max_pool2d"(%48) <{kernel = array<i64: 2, 2>, nan_mode = #tosa.nan_mode<PROPAGATE>, pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 2, 2>}> : (tensor<1x8x8x8xi8>) -> tensor<1x4x4x8xi8>
    %50 = "tosa.const_shape"() <{values = dense<[4, 2, 4, 2]> : tensor<4xindex>}> : () -> !tosa.shape<4>
    %51 = "tosa.const_shape"() <{values = dense<-1> : tensor<2xindex>}> : () -> !tosa.shape<2>
    %52 = "tosa.const_shape"() <{values = dense<1> : tensor<2xindex>}> : () -> !tosa.shape<2>
    %53 = "tosa.resize"(%49, %50, %51, %52) <{mode = #tosa.resize_mode<BILINEAR>}> : (tensor<1x4x4x8xi8>, !tosa.shape<4>, !tosa.shape<2>, !tosa.shape<2>) -> tensor<1x8x8x8xi32>
    %54 = "tosa.const"() <{values = dense<1073741824> : tensor<1xi32>}> : () -> tensor<1xi32>
    %55 = "tosa.const"() <{values = dense<34> : tensor<1xi8>}> : () -> tensor<1xi8>
    %56 = "tosa.const"() <{values = dense<0> : tensor<1xi32>}> : () -> tensor<1xi32>
    %57 = "tosa.const"() <{values = dense<0> : tensor<1xi8>}> : () -> tensor<1xi8>
    %58 = "tosa.rescale"(%53, %54, %55, %56, %57) <{input_unsigned = false, output_unsigned = false, per_channel = false, rounding_mode = #tosa.rounding_mode<DOUBLE_ROUND>, scale32 = true}> : (tensor<1x8x8x8xi32>, tensor<1xi32>, tensor<1xi8>, tensor<1xi32>, tensor<1xi8>) -> tensor<1x8x8x8xi8>
    %59 = "tosa.concat"(%48, %58) <{axis = 3 : i32}> : (tensor<1x8x8x8xi8>, tensor<1x8x8x8xi8>) -> tensor<1x8x8x16xi8>
    %60 = "tosa.const_shape"() <{values = dense<[0, 0, 0, 1, 1, 0, 0, 0]> : tensor<8xindex>}> : () -> !tosa.shape<8>
    %61 = "tosa.const"() <{values = dense<2> : tensor<1xi8>}> : () -> tensor<1xi8>
    %62 = "tosa.pad"(%59, %60, %61) : (tensor<1x8x8x16xi8>, !tosa.shape<8>, tensor<1xi8>) -> tensor<1x9x9x16xi8>
    %63 = "tosa.const"() <{values = dense<2> : tensor<1xi8>}> : () -> tensor<1xi8>
    %64 = "tosa.const"() <{values = dense<-4> : tensor<1xi8>}> : () -> tensor<1xi8>
    %65 = "tosa.avg_pool2d"(%62, %63, %64) <{acc_type = i32, kernel = array<i64: 5, 5>, pad = array<i64: 1, 1, 1, 1>, stride = array<i64: 3, 3>}> : (tensor<1x9x9x16xi8>, tensor<1xi8>, tensor<1xi8>) -> tensor<1x3x3x16xi8>
    %66 = "tosa.const"() <{values = dense<1677721600> : tensor<1xi32>}> : () -> tensor<1xi32>
    %67 = "tosa.const"() <{values = dense<23> : tensor<1xi8>}> : () -> tensor<1xi8>
    %68 = "tosa.const"() <{values = dense<-4> : tensor<1xi8>}> : () -> tensor<1xi8>
    %69 = "tosa.const"() <{values = dense<0> : tensor<1xi16>}> : () -> tensor<1xi16>
    %70 = "tosa.rescale"(%65, %66, %67, %68, %69) <{input_unsigned = false, output_unsigned = false, per_channel = false, rounding_mode = #tosa.rounding_mode<DOUBLE_ROUND>, scale32 = true}> : (tensor<1x3x3x16xi8>, tensor<1xi32>, tensor<1xi8>, tensor<1xi8>, tensor<1xi16>) -> tensor<1x3x3x16xi16>
    %71 = "tosa.const_shape"() <{values = dense<[1, 1, 1, 144]> : tensor<4xindex>}> : () -> !tosa.shape<4>
    %72 = "tosa.reshape"(%70, %71) : (tensor<1x3x3x16xi16>, !tosa.shape<4>) -> tensor<1x1x1x144xi16>
    %73 = "tosa.const"() <{values = dense<"0x28136B1A6276969200FF0E3ED0AD2EE36E903539C596D1E57A5FBBF81969A2446C6AC6A01892A192B55E2C227CFF8AA9C22CDBD19C3586F53E012F4AB9978E14C3B23C4E74FD057D00AEC1768B4D25FB5550F01A4327FC6961900C5595E102D3327EDD479DFC81EC836078965135CD4A764C31D21B4B36B9E9DC31EAEB0A149C6CE8AC80EF3ECB5AB3A3E434CC52857B8C5880ECCF7A2779EA0000400269B1F9BF5DA33369CBC74417126298C5E46A92F3F983ED26ECCE167B9FC96FCB2FD95215652315FD8A9E3623119D534B08C150057FC7D94DABD2E4394049F01D1645A0D139B3C77AB07F5CA710D2FC1C666E96AD32B4D315AC7E2CBADC25D41F71DDB3C9030E8624A92162B14A880E2AB8480EEB83A236E83776253D1CCC921CBF9E131CE4217D426C91A6DB17323268A2ABD0AA37E966C8D7CCBD5752CB1560FA67C1B9922184AD14F0B003797B9B40F3F7E556BB153FEA249E39CD95CBDA250555ED628AD3B1E171A2A9E85A825247E48AF73352A82E0E5635415A30E4690E529AAD0C3F73965CED73E56BB3D7707C98A5816FD2077D56C3DF54FEAC701646751C375B7B09132B7BF356C7479C63D721A4DB98077CB9C447B0ABB7130009872CD042559CCB1FACE9D91D3E31D1154D3B490514F61CC9F5BA01314932ACB2DF78872BCB0796575FFC47F93AC2D1A7F4364858B02DC5DEDE131610906F5AE312AA22606D658E8C3CB2B0228F49AD1B21B1E69E7B01A5503DB7D6930E0D8DB1F4913D4535524DE5F3CBABC639DC7F132A074CDA1C235D2C190E8EE3CF1FD017FFD701CDB70B7D1C1D1C61E2EC100E7CAEEDB5570D94AF60F17197C30C83E4FBBCAE6D780065FC758B1A8A036255B627AABFED6F2BF0B446170027AE69CBFA13ACA4F9831AEFBD43D31DB5D2203723FCC07F6946CA5414C247A614B392EEF20381B195478C5EB6D0D602DD18E0387DA59EC7B33B39117E667BF20DE8C8CE3EBBA52609C3CD5C8AC50F2C12114520206542AB77A6"> : tensor<5x1x1x144xi8>}> : () -> tensor<5x1x1x144xi8>
    %74 = "tosa.const"() <{values = dense<[888, -756, 963, -847, 772]> : tensor<5xi48>}> : () -> tensor<5xi48>
    %75 = "tosa.const"() <{values = dense<0> : tensor<1xi16>}> : () -> tensor<1xi16>
    %76 = "tosa.const"() <{values = dense<0> : tensor<1xi8>}> : () -> tensor<1xi8>
    %77 = "tosa.conv2d"(%72, %73, %74, %75, %76) <{acc_type = i48, dilation = array<i64: 1, 1>, local_bound = false, pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 1, 1>}> : (tensor<1x1x1x144xi16>, tensor<5x1x1x144xi8>, tensor<5xi48>, tensor<1xi16>, tensor<1xi8>) -> tensor<1x1x1x5xi48>
    %78 = "tosa.const"() <{values = dense<16777> : tensor<1xi16>}> : () -> tensor<1xi16>
    %79 = "tosa.const"() <{values = dense<24> : tensor<1xi8>}> : () -> tensor<1xi8>
    %80 = "tosa.const"() <{values = dense<0> : tensor<1xi48>}> : () -> tensor<1xi48>
    %81 = "tosa.const"() <{values = dense<0> : tensor<1xi16>}> : () -> tensor<1xi16>
    %82 = "tosa.rescale"(%77, %78, %79, %80, %81) <{input_unsigned = false, output_unsigned = false, per_channel = false, rounding_mode = #tosa.rounding_mode<SINGLE_ROUND>, scale32 = false}> : (tensor<1x1x1x5xi48>, tensor<1xi16>, tensor<1xi8>, tensor<1xi48>, tensor<1xi16>) -> tensor<1x1x1x5xi16>
    %83 = "tosa.const_shape"() <{values = dense<[1, 5]> : tensor<2xindex>}> : () -> !tosa.shape<2>
    %84 = "tosa.reshape"(%82, %83) : (tensor<1x1x1x5xi16>, !tosa.shape<2>) -> tensor<1x5xi16>
    %85 = "tosa.argmax"(%84) <{axis = 1 : i32, nan_mode = #tosa.nan_mode<PROPAGATE>}> : (tensor<1x5xi16>) -> tensor<1xi32>
    "func.return"(%84, %85) : (tensor<1x5xi16>, tensor<1xi32>) -> ()
  }) : () -> ()
}) {tosa.description = "TOSA FBS Converted", tosa.fbs_version = "1.1.0d"} : () -> ()
