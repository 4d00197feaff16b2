"""Tiny architectures of transformers on padded rows, alone and under peft's adapters."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import peft
import transformers as hf
from case import WORDS, Case, Net, integers, left_mask, reals, right_mask, tokens
from torch import Tensor, nn

SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 12,
    "max_position_embeddings": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
    "use_cache": False,
}
DECODER: dict[str, Any] = {"num_key_value_heads": 1, "head_dim": 4}
T5: dict[str, Any] = {
    "d_kv": 4,
    "d_ff": 12,
    "num_decoder_layers": 1,
    "decoder_start_token_id": 0,
}
BART = {
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 12,
    "decoder_ffn_dim": 12,
}
CLASSIFIER, CAUSAL = hf.AutoModelForSequenceClassification, hf.AutoModelForCausalLM
RIGHT, LEFT = [tokens(), right_mask], [tokens(left_mask), left_mask]


def create(
    auto: Any, kind: str, keeps_dropout: bool = False, **sizes: Any
) -> nn.Module:
    config = hf.AutoConfig.for_model(kind, **SIZES | sizes)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float) and not keeps_dropout:
            setattr(config, key, 0.0)
    return auto.from_config(config).train()


def logits(net: Net, ids: Tensor, mask: Tensor) -> Tensor:
    return net.model(input_ids=ids, attention_mask=mask).logits


def own_loss(net: Net, ids: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
    return net.model(input_ids=ids, attention_mask=mask, labels=labels).loss


def translation(kind: str, **sizes: Any) -> Case:
    def call(net: Net, ids: Tensor, mask: Tensor, shifted: Tensor) -> Tensor:
        return net.model(ids, mask, decoder_input_ids=shifted).logits

    def build() -> nn.Module:
        return Net(call, model=create(SEQ2SEQ, kind, **sizes))

    return Case(build, [*RIGHT, tokens()], "logits")


def text(auto: Any, kind: str, inputs: Sequence[Any] = RIGHT, **sizes: Any) -> Case:
    return Case(
        lambda: Net(logits, model=create(auto, kind, **sizes)), inputs, "logits"
    )


def with_loss(auto: Any, kind: str, labels: Callable[[], Tensor], **sizes: Any) -> Case:
    return Case(
        lambda: Net(own_loss, model=create(auto, kind, **sizes)),
        [*RIGHT, labels],
        "own",
    )


def unlabelled(auto: Any, kind: str, shape: Sequence[int], **sizes: Any) -> Case:
    """A classifier of images or sound."""
    return Case(
        lambda: Net(
            lambda net, x: net.model(x).logits, model=create(auto, kind, **sizes)
        ),
        [reals(*shape)],
        "logits",
    )


def adapted(auto: Any, kind: str, config: Callable[[], Any], **sizes: Any) -> Case:
    def build() -> nn.Module:
        return Net(
            logits, model=peft.get_peft_model(create(auto, kind, **sizes), config())
        )

    return Case(build, RIGHT, "logits")


LORA = adapted(CLASSIFIER, "bert", lambda: peft.LoraConfig(task_type="SEQ_CLS", r=2))
SEQ2SEQ, IMAGES = hf.AutoModelForSeq2SeqLM, hf.AutoModelForImageClassification

CASES: dict[str, Case] = {
    "bert": text(CLASSIFIER, "bert"),
    "bert_dropout": replace(
        text(CLASSIFIER, "bert", keeps_dropout=True), is_random=True
    ),
    "bert_masked_words": with_loss(hf.AutoModelForMaskedLM, "bert", tokens()),
    "distilbert": with_loss(CLASSIFIER, "distilbert", integers(2), hidden_dim=12),
    "roberta": text(hf.AutoModelForTokenClassification, "roberta"),
    "albert": text(CLASSIFIER, "albert", embedding_size=4, num_hidden_layers=2),
    "deberta_v2": text(
        CLASSIFIER,
        "deberta-v2",
        relative_attention=True,
        position_buckets=4,
        pos_att_type=["p2c", "c2p"],
        pooler_hidden_size=8,
    ),
    "mpnet": text(CLASSIFIER, "mpnet"),
    "modernbert": text(
        CLASSIFIER,
        "modernbert",
        num_hidden_layers=2,
        local_attention=4,
        cls_token_id=1,
        sep_token_id=2,
    ),
    "gpt2": with_loss(CAUSAL, "gpt2", tokens()),
    "gpt2_classifier": text(CLASSIFIER, "gpt2"),
    "gpt_neox": text(CAUSAL, "gpt_neox", hidden_size=16),
    "llama_left_padded": text(CAUSAL, "llama", LEFT, **DECODER),
    "qwen3": text(CAUSAL, "qwen3", tie_word_embeddings=True, **DECODER),
    "gemma2": text(CAUSAL, "gemma2", sliding_window=3, **DECODER),
    "mixtral": text(CAUSAL, "mixtral", num_local_experts=3, **DECODER),
    "t5": translation("t5", **T5),
    "t5_eager": translation("t5", **T5, attn_implementation="eager"),
    "bart": translation("bart", **BART),
    "bart_labels": with_loss(SEQ2SEQ, "bart", tokens(), **BART),
    "vit": unlabelled(IMAGES, "vit", (3, 8, 8), image_size=8, patch_size=4),
    "wav2vec2": unlabelled(
        hf.AutoModelForAudioClassification,
        "wav2vec2",
        [40],
        conv_dim=(4, 4),
        conv_stride=(2, 2),
        conv_kernel=(4, 3),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        classifier_proj_size=4,
        mask_time_prob=0.0,
    ),
    "lora": LORA,
    "lora_trainable": replace(
        LORA, trainable=["*lora_*", "*classifier.modules_to_save*"]
    ),
    "dora": adapted(
        CAUSAL, "llama", lambda: peft.LoraConfig(r=2, use_dora=True), **DECODER
    ),
    "ia3": adapted(CAUSAL, "llama", peft.IA3Config, **DECODER),
    "prompt_tuning": adapted(
        CLASSIFIER,
        "bert",
        lambda: peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2),
    ),
}
