"""One Baichuan layer in int4 groups, on a chip that scales groups and on one that scales only channels.

The second gets ipex-llm's lowering: each linear is split along K into per-channel linears, whose results are summed.
"""

from dataclasses import replace

import numpy as np

import npusim
from npusim.frontends.checkpoint import Step, open_checkpoint
from npusim.ir import Held
from npusim.verify import verify

LAYER = "baichuan2-7b:num_hidden_layers=1"
NARROW = f"{LAYER},hidden_size=256,num_attention_heads=2,intermediate_size=384,vocab_size=100"
CHIPS = {"groupwise": [0, 128], "split": [0]}  # the group sizes that each takes; 0 is a whole channel


def with_random_weights(checkpoint):
    random, modules = np.random.default_rng(0), {}
    for name, module in checkpoint.modules.items():
        shape = module.weight.type.shape
        values = (
            random.normal(0, shape[1] ** -0.5, shape) if len(shape) == 2 else random.normal(1, 0.1, shape)
        )
        modules[name] = replace(module, weight=Held(values.astype(np.float16)))
    return replace(checkpoint, modules=modules)


def layer_cycles(report):
    return sum(op.cycles for op in report.ops if op.name.startswith("model.layers."))


def main():
    # Values are checked on a narrow layer, which is quick. Cycles need no weights, so they are for the real one.
    graph = with_random_weights(open_checkpoint(NARROW)).graph(Step(tokens=4, context=8))
    for name, groups in CHIPS.items():
        formats = [{"bits": 4, "groups": groups}]
        options = {
            "target": "intel-npu3720",
            "weights": "int4:g128:ipex",
            "set": {"weights.formats": formats},
        }
        print(f"{name}: the IR of W_pack")
        for line in str(npusim.compile(graph, **options).graph).splitlines():
            if "W_pack" in line.partition("=")[0]:
                print(line)
        print(f"{name}: verify {'passes' if verify(graph, **options).ok else 'FAILS'}")
        cost = npusim.llm.estimate(LAYER, prompt_tokens=1024, new_tokens=2, **options)
        print(
            f"{name}: {layer_cycles(cost.prefill):,} cycles of prefill, {layer_cycles(cost.decode):,} a token\n"
        )


if __name__ == "__main__":
    main()
