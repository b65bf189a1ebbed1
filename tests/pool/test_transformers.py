"""Hugging Face's models and inputs, in small random configurations."""

import pytest
import torch
from torch.utils.data import DataLoader

import torchal as tal
from torchal.pool import cover, select, take

transformers = pytest.importorskip("transformers")
datasets, peft = pytest.importorskip("datasets"), pytest.importorskip("peft")
tokenizers = pytest.importorskip("tokenizers")

WORDS = ["[UNK]", "[PAD]", *"abcdefghij"]  # so that the padding is not token 0
TOKENIZER = transformers.PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]")
    ),
    pad_token="[PAD]",
)
TOKENIZER.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
TEXTS = [
    " ".join(WORDS[2 + (i * j + i // 10) % 10] for j in range(1, 3 + i % 5)) for i in range(30)
]
ENCODED = TOKENIZER(TEXTS, padding=True, return_tensors="pt")


def network(kind="roberta", task=transformers.AutoModelForSequenceClassification):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 16, "max_position_embeddings": 32, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=12, pad_token_id=1, num_labels=3, **sizes
    )
    return task.from_config(config)


def picks(module, pool, **options):
    return select(tal.Model(module, tal.Categorical()), pool, 5, **options)


def table():
    return datasets.Dataset.from_dict(dict(TOKENIZER(TEXTS)) | {"label": [99] * 30})


FORMS = {
    "data set": table,
    "padded data set": lambda: datasets.Dataset.from_dict(dict(ENCODED)).with_format("torch"),
    "collator": lambda: DataLoader(
        table(), 8, shuffle=True, collate_fn=transformers.DataCollatorWithPadding(TOKENIZER)
    ),
    "batches": lambda: [
        TOKENIZER(TEXTS[i : i + 3], padding=True, return_tensors="pt") for i in range(0, 30, 3)
    ],
    "lists": lambda: TOKENIZER(TEXTS, padding=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_padding_and_the_pools_form_change_nothing(form):
    module, pool = network().requires_grad_(False), FORMS[form]()
    module.roberta.encoder.layer[0].attention.self.requires_grad_()
    expected = picks(module, ENCODED, given=take(ENCODED, [4, 20]))
    torch.testing.assert_close(
        picks(module, pool, given=take(pool, [4, 20])).gains, expected.gains, rtol=1e-3, atol=0
    )


@pytest.mark.parametrize("kind", ["roberta", "bert", "llama", "gpt2"])
def test_a_transformer_runs_under_vmap_as_it_does_a_row_at_a_time(kind):
    def branching(module, batch):
        return module(**batch) if batch["input_ids"].sum() > 0 else None

    mapped = picks(module := network(kind), ENCODED)
    model = tal.Model(module, tal.Categorical(), forward=branching)
    looped = select(model, ENCODED, 5)
    assert mapped.derivatives.way == "vmap", mapped.derivatives
    assert looped.derivatives.way == "loop"
    assert "control flow" in looped.derivatives.reason
    # The two ways sketch the same gradients differently, so a whole layer is compared.
    names = [
        next(
            name for name, _ in module.named_parameters() if "norm" in name.lower() or "ln_" in name
        )
    ]
    mapped, looped = (
        picks(module, ENCODED, parameters=names),
        select(model, ENCODED, 5, parameters=names),
    )
    assert mapped.derivatives.way == "vmap"
    torch.testing.assert_close(mapped.gains, looped.gains, rtol=1e-3, atol=0)


def test_a_column_of_texts_beside_the_tokens_does_not_force_a_loop():
    picked = picks(module := network(), table().add_column("text", TEXTS))
    assert picked.derivatives.way == "vmap"
    assert picked.indices.equal(picks(module, table()).indices)


def test_texts_of_one_length_share_a_pass_and_keep_their_places():
    module, widths = network().eval(), []
    module.register_forward_pre_hook(
        lambda _, args, batch: widths.extend(batch["attention_mask"].flatten().tolist()),
        with_kwargs=True,
    )
    loader = DataLoader(table(), 6, collate_fn=transformers.DataCollatorWithPadding(TOKENIZER))
    logits = tal.Trained(tal.Model(module, tal.Categorical())).predict(loader)
    assert all(widths[-int(ENCODED["attention_mask"].sum()) :])
    torch.testing.assert_close(logits.float(), module(**ENCODED).logits)


def test_lora_needs_no_vmap():
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    module = peft.get_peft_model(network("bert"), config)
    picked = picks(module, ENCODED)
    assert picked.derivatives.way == "layers"
    assert picked.parameters == module.get_nb_trainable_parameters()[0]


def test_padded_tokens_have_no_classes():
    module = network("bert", transformers.AutoModelForTokenClassification)
    longer = TOKENIZER(TEXTS, padding="max_length", max_length=12, return_tensors="pt")
    module.bert.requires_grad_(False).encoder.layer[0].attention.self.requires_grad_()
    expected = picks(module, ENCODED)
    for pool in (longer, table()):
        torch.testing.assert_close(picks(module, pool).gains, expected.gains, rtol=1e-3, atol=0)


def test_a_first_batch_depends_on_neither_padding_nor_untrained_layers():
    model = tal.Model(network("bert"), tal.Categorical())
    first = cover(model, ENCODED, 4)
    torch.nn.init.zeros_(model.module.bert.pooler.dense.weight)
    assert cover(model, FORMS["collator"](), 4).equal(first)
