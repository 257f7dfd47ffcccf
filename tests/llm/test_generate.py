"""Generation: the tokens, where it stops, sampling, and text."""

import io
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sentencepiece

import npusim
from npusim import NpusimError
from npusim.kernels import driver
from npusim.llm.sampling import Sampler
from npusim.llm.text import Stream
from npusim.runtime.execution.image import Workspace
from tests.llm.checkpoints import TOKENS, config_of, forward, random_checkpoint, save


@pytest.fixture(scope="module")
def greedy(tiny):
    ids = TOKENS[:5]
    for _ in range(12):
        ids.append(int(forward(*tiny[1:], ids)[-1].argmax()))
    return ids[5:]


def test_greedy_tokens_are_those_of_a_plain_forward_pass(tiny, greedy):
    llm = npusim.llm.load(tiny[0])
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda _: llm.generate(TOKENS[:5], max_new_tokens=12), range(6)))
    assert [(x.token_ids, x.text, x.stop) for x in replies] == [(greedy, None, "max_new_tokens")] * 6


def test_a_request_sees_nothing_of_the_one_before(tiny, greedy):
    llm = npusim.llm.load(tiny[0])
    first = llm.logits(TOKENS)
    llm.generate(TOKENS[::-1], max_new_tokens=20, threads=1)
    assert llm.generate(TOKENS[:5], max_new_tokens=12, threads=2).token_ids == greedy
    assert llm.logits(TOKENS).tobytes() == first.tobytes()


def test_a_session_goes_on_after_an_interrupted_token(tiny, greedy, monkeypatch):
    def stop_midway(workspace, threads):
        workspace.cells[workspace._image.status + driver.CHUNK] = 1
        raise KeyboardInterrupt

    session = npusim.llm.load(tiny[0]).session(20)
    session.feed(TOKENS[:5])
    session.feed(greedy[:1])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Workspace, "run", stop_midway)
        session.feed(greedy[1:2])
    assert [int(session.feed([token]).argmax()) for token in greedy[1:-1]] == greedy[2:]


def test_a_reply_ends_at_an_end_token_but_not_too_early(tiny, greedy, tmp_path):
    (save(tmp_path, *tiny[1:]) / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [greedy[3]]})
    )
    llm, length = npusim.llm.load(tmp_path), greedy.index(greedy[3]) + 1
    reply = llm.generate(TOKENS[:5])
    assert (reply.token_ids, reply.stop) == (greedy[:length], "end")
    assert reply.decode == llm.estimate(5, length).decode
    longer = llm.generate(TOKENS[:5], max_new_tokens=9, min_new_tokens=9).token_ids
    assert len(longer) == 9 and greedy[3] not in longer


def test_a_reply_stops_where_the_context_ends(tiny, greedy):
    reply = npusim.llm.load(tiny[0], max_context=9).generate(TOKENS[:5])
    assert (reply.token_ids, reply.stop) == (greedy[:4], "max_context")


@pytest.mark.parametrize(
    ("options", "request_", "named"),
    [
        ({"max_prompt": 20}, {}, "21 tokens, but --max-prompt is 20"),
        ({"max_context": 21}, {}, "context of 21"),
        ({"max_context": 30}, {"min_new_tokens": 10}, "context of 30"),
        ({}, {"prompt": [1] * 2048}, "the model's context of 2,048"),
        ({}, {"prompt": []}, "no tokens"),
        ({}, {"prompt": [1, 97]}, "id 97"),
        ({}, {"prompt": [-1]}, "id -1"),
        ({}, {"prompt": [[1, 2]]}, "flat list"),
        ({}, {"prompt": "hello"}, "no tokenizer"),
        ({}, {"max_new_tokens": 0}, "max_new_tokens"),
        ({}, {"top_k": 5}, "temperature"),
        ({"kv_cache": "nf4"}, {}, "KV cache"),
    ],
)
def test_bad_requests_are_refused(options, request_, named, tiny):
    with pytest.raises(NpusimError, match=named):
        npusim.llm.load(tiny[0], **options).generate(**{"prompt": TOKENS, **request_})


def test_a_bad_option_is_refused_on_loading(tiny):
    with pytest.raises(NpusimError, match="int7"):
        npusim.llm.load(tiny[0], weights="int7")


def test_shapes_alone_cannot_generate(tmp_path):
    with pytest.raises(NpusimError, match="weight files"):
        npusim.llm.load(save(tmp_path, config_of())).logits(TOKENS)


def test_sampling_follows_its_seed(tiny):
    llm = npusim.llm.load(tiny[0])
    first, again, other = (llm.generate(TOKENS, 16, temperature=1, seed=seed).token_ids for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, None, 1, [1, 4, 2, 3]),
        (0.5, None, 1, [1, 16, 4, 9]),
        (1, 2, 1, [0, 4, 0, 3]),
        (1, None, 0.75, [0, 4, 2, 3]),
    ],
)
def test_samples_have_the_right_distribution(temperature, top_k, top_p, weights):
    sample, logits, draws = Sampler(temperature, top_k, top_p, seed=0), np.log([1.0, 4, 2, 3]), 4000
    counts = Counter(sample(logits) for _ in range(draws))
    for token, chance in enumerate(np.array(weights) / sum(weights)):
        assert abs(counts[token] - draws * chance) <= 4 * np.sqrt(draws * chance * (1 - chance))


def test_logits_that_overflowed_are_not_sampled():
    with pytest.raises(NpusimError, match="a logit is nan"):
        Sampler(0, None, 1, 0)(np.array([1, np.nan, 2]))


def test_streamed_pieces_are_whole_characters_and_add_up(talker):
    llm, pieces = npusim.llm.load(talker), []
    ids, stream = llm.text.encode("a日本🙂"), Stream(llm.text.vocabulary, pieces.append)
    for count in range(len(ids)):
        stream.update(ids[: count + 1])
    assert pieces == list("a日本🙂")
    for seed in range(5):
        pieces.clear()
        reply = llm.generate("hello", 30, temperature=1, seed=seed, stream=pieces.append)
        assert "".join(pieces) == reply.text


def test_baichuan_chats_through_sentencepiece(tmp_path):
    folder, *_ = random_checkpoint(tmp_path, "baichuan")
    model, lines = io.BytesIO(), ["the cat sat on the mat", "a dog ran in the park"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=30, model_type="bpe", minloglevel=2
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "generation_config.json").write_text('{"user_token_id": 95, "assistant_token_id": 96}')
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode("the cat ran")
    llm, pieces = npusim.llm.load(folder), []
    reply = llm.generate("the cat ran", 40, temperature=2, stream=pieces.append)
    assert reply.prompt_ids == [95, *expected, 96]
    assert "".join(pieces) == reply.text != ""
    assert llm.text.encode("the cat ran</s>") == [*expected, 2]
    assert llm.text.vocabulary.decode([*expected, 2, 96]) == "the cat ran"


@pytest.mark.parametrize("ids", [[-1], [97], [1.5], []], ids=str)
def test_a_session_refuses_what_is_no_token(ids, tiny):
    with pytest.raises(NpusimError, match="token"):
        npusim.llm.load(tiny[0]).session(4).feed(ids)
