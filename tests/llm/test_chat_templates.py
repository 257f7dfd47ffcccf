"""What a chat template makes of a message."""

import json

import pytest

import npusim
from npusim import NpusimError


def with_template(folder, template):
    settings = {"chat_template": template, "eos_token": {"content": "</s>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return npusim.llm.load(folder)


def test_text_gets_the_chat_template_unless_it_is_raw(talker):
    llm = with_template(talker, "{{ messages[0].content + eos_token }}{{ '>' if add_generation_prompt }}")
    hello, mark = (llm.text.vocabulary.encode(text, framed=False) for text in ("hello", ">"))
    assert len(hello) == 5
    assert llm.generate("hello", 1).prompt_ids == [*hello, 1, *mark]
    assert llm.generate("hello", 1, chat=False).prompt_ids == [0, *hello]


def test_a_template_may_mark_the_reply(talker):
    turn = "{% if m.role == 'assistant' %}{% generation %}!{% endgeneration %}{% else %}{{ m.content }}{% endif %}"
    llm = with_template(
        talker, "{% for m in messages %}" + turn + "{% endfor %}{% generation %}>{% endgeneration %}"
    )
    assert llm.text.encode("hi", chat=True) == llm.text.vocabulary.encode("hi>", framed=False)


@pytest.mark.parametrize("token", ["<s>", {"content": "<s>", "lstrip": False}], ids=["text", "object"])
def test_a_template_sees_the_tokens_of_the_special_tokens_map(token, talker):
    (talker / "special_tokens_map.json").write_text(json.dumps({"bos_token": token, "sep_token": "</s>"}))
    settings = {
        "chat_template": "{{ bos_token }}{{ sep_token }}",
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    (talker / "tokenizer_config.json").write_text(json.dumps(settings))
    assert npusim.llm.load(talker).text.encode("", chat=True) == [0, 1]


@pytest.mark.parametrize(
    "template", ["{{ messages.__class__.__mro__ }}", "{{ raise_exception('no') }}", "{% if"]
)
def test_a_template_stays_in_its_sandbox(template, talker):
    with pytest.raises(NpusimError, match="chat template fails"):
        with_template(talker, template).generate("hello")
