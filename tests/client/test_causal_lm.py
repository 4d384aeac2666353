"""Through `causal_lm`, a real model treats each packed document as if it were alone."""

from itertools import pairwise

import pytest

import recordfeed
from tests.support.records import example, write_records

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
causal_lm = recordfeed.huggingface.causal_lm

EOS = 1
# Each prompt's first token names its document.
DOCUMENTS = {n: ([n] + [40] * (n % 3), [41 + n % 4] * (1 + n % 4)) for n in range(2, 15)}
SIZES = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}


@pytest.fixture
def options(folder):
    records = [example(prompt=prompt, reply=reply) for prompt, reply in DOCUMENTS.values()]
    write_records(folder / "part", records)
    joined = {"dtype": "int64", "kind": "ragged", "join": ["prompt", "reply"], "cast": "int32"}
    pack = {"length": 20, "method": "best_fit", "eos": {"input_ids": EOS}}
    features = {"input_ids": joined}
    return {"file_pattern": folder.name, "features": features, "pack": pack, "num_epochs": 1}


def tiny_model(kind, attention):
    torch.manual_seed(0)
    own = {} if kind == "gpt2" else {"intermediate_size": 16, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.3, **SIZES | own)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral"])
def test_each_document_has_its_own_logits_and_only_replies_count(client, options, kind, attention):
    model, [batch] = tiny_model(kind, attention), client.stream(**options)
    packed = model(**causal_lm(batch, train_on=[2]))
    unseparated = model(input_ids=causal_lm(batch)["input_ids"]).logits
    losses, leaks = [], 0
    for name, (prompt, reply) in DOCUMENTS.items():
        tokens = torch.tensor([*prompt, *reply, EOS])
        [row], [start] = (batch["input_ids"] == name).nonzero()
        alone, place = model(input_ids=tokens[None]).logits[0], slice(start, start + len(tokens))
        torch.testing.assert_close(packed.logits[row, place], alone, atol=1e-3, rtol=1e-3)
        leaks += not torch.allclose(unseparated[row, place], alone, atol=1e-2)
        each = torch.nn.functional.cross_entropy(alone[:-1], tokens[1:], reduction="none")
        losses.append(each[len(prompt) - 1 :])
    assert leaks == len(DOCUMENTS) - batch.size  # every document but a row's first
    torch.testing.assert_close(packed.loss, torch.cat(losses).mean())


@pytest.mark.parametrize("method", ["best_fit", "concat"])
def test_labels_and_bounds_follow_the_segments(client, options, method):
    options["pack"] = {"length": 8, "method": method, "eos": {"input_ids": EOS}}
    [batch] = client.stream(batch_size=16, pad_remainder=True, **options)
    arguments = causal_lm(batch)
    segments = [(row, n) for row, ids in enumerate(batch["segment_ids"].tolist()) for n in ids]
    is_first = [a != b for a, b in pairwise([None, *segments])]
    labels = [
        -100 if first or not segment or row >= batch.size else token
        for first, (row, segment), token in zip(
            is_first, segments, batch["input_ids"].ravel(), strict=True
        )
    ]
    assert batch.size < 16 and arguments["labels"].flatten().tolist() == labels

    # FlashAttention needs a GPU, so this checks only what it is told: one segment for each span.
    spans = list(pairwise(arguments["cu_seq_lens_q"].tolist()))
    assert all(len(set(segments[start:stop])) == 1 for start, stop in spans)
    assert all(is_first[start] or not segments[start][1] for start, _ in spans)
    assert (spans[0][0], spans[-1][1]) == (0, len(segments))
    assert arguments["max_length_q"] == max(stop - start for start, stop in spans)


def test_what_is_refused(client, options):
    [batch] = client.stream(**options)
    for mistake, advice in [({"tokens": "text"}, "name the packed"), ({"train_on": [0]}, "from 1")]:
        with pytest.raises(recordfeed.Error, match=advice):
            causal_lm(batch, **mistake)
    del batch["input_ids_part"]
    with pytest.raises(recordfeed.Error, match="needs a feature with `join`"):
        causal_lm(batch, train_on=[2])
    with pytest.raises(recordfeed.Error, match="the option `pack`"):
        causal_lm({"input_ids": batch["input_ids"]})
