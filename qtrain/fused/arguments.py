"""The arguments of a model's forward that a pass knows. With any other, transformers' own attention runs."""

TENSORS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels", "shift_labels")
OF_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch", "ignore_index", "logits_to_keep")
REPEAT_POSITIONS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")  # and so are dropped
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # known while they mark no image, whose tokens see each other
OPTIONS = {"is_causal": True, "output_attentions": False}  # known at these values, which the config may set too
_OTHERS = ("use_cache", "cache_position", "return_dict", "output_router_logits")
_COLLECTED = ("output_hidden_states", "tie_last_hidden_states")  # by hooks

KNOWN = frozenset((*TENSORS, *OF_THE_LOSS, *TOKEN_TYPES, *OPTIONS, *_OTHERS, *_COLLECTED))
