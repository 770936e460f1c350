"""A byte-level tokenizer with a few merges, so that tests need no download."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

# Like SmolLM2's: a default system prompt, and no markers around the assistant's turns.
CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BOS, START, END = "<s>", "<|im_start|>", "<|im_end|>"


def tiny_tokenizer(chat_template=CHATML, adds="$A"):
    """Pads with its end token. `adds` is what it puts around a text, as in "<s> $A"."""
    merges = [("Ġ", "y"), ("Ġy", "e"), ("Ġye", "s")]
    tokens = [BOS, START, END, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens([BOS, START, END])
    backend.post_processor = processors.TemplateProcessing(single=adds, special_tokens=[(BOS, 0), (END, 2)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=BOS, eos_token=END, pad_token=END, chat_template=chat_template
    )
