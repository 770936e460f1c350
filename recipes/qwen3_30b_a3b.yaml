# accelerate launch recipes/qlora.py --config recipes/qwen3_30b_a3b.yaml --data train.jsonl
#
# The dense checkpoint, rounded to int4 as it loads; --model takes a quantized one too. At this rank the experts'
# adapters have 315M parameters, and take 5.9 GiB with their gradients and AdamW's state. Where that does not fit, only
# attention is adapted. For a card that cannot hold the base, add --backend stream.
#
# An expert sees a sixteenth of the tokens, so a pass should be as large as memory allows.
model: Qwen/Qwen3-30B-A3B
max_length: 2048
batch_size: 4
lora_rank: 8
lora_alpha: 16
learning_rate: 2e-4
schedule: cosine
warmup_steps: 10
eval_steps: 100
