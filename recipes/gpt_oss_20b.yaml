# accelerate launch recipes/qlora.py --config recipes/gpt_oss_20b.yaml --data train.jsonl
#
# The published checkpoint, whose experts are MXFP4. At this rank their adapters have 177M parameters, and take 3.3 GiB
# with their gradients and AdamW's state. Where that does not fit, only attention is adapted.
model: openai/gpt-oss-20b
max_length: 2048
batch_size: 1
grad_accum: 4
lora_rank: 16
learning_rate: 2e-4
schedule: cosine
warmup_steps: 10
eval_steps: 100
