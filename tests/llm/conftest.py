import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.llm.checkpoints import random_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A Llama without a tokenizer: its folder, config and weights."""
    return random_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def talker(tmp_path):
    """The folder of a Llama whose tokens are single bytes, after `<s>` and `</s>`."""
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.add_special_tokens(pieces[:2])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.enable_truncation(4)
    folder, *_ = random_checkpoint(tmp_path / "talker", vocab_size=len(pieces), eos_token_id=1)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
