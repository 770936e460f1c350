# accelerate launch recipes/qlora.py --config recipes/quip_2bit.yaml --model MODEL --data train.jsonl
#
# A 2-bit QuIP# model: a published one, or one from
#   qtrain quantize --model DENSE --method quip --bits 2 --data text.txt --output_dir MODEL
#
# One row at a time, so that the memory plan can fit a large model to a small card.
max_length: 2048
batch_size: 1
grad_accum: 4
lora_rank: 16
learning_rate: 2e-4
schedule: cosine
warmup_steps: 10
eval_steps: 100
