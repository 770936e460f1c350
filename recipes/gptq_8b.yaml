# accelerate launch recipes/qlora.py --config recipes/gptq_8b.yaml --model MODEL --data train.jsonl
#
# A 4-bit model of about 8B parameters. The memory plan fits this batch to the card.
max_length: 2048
batch_size: 4
learning_rate: 2e-4
schedule: cosine
warmup_steps: 10
eval_steps: 100
