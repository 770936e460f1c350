# accelerate launch recipes/qlora.py --config recipes/gptq_8b.yaml --model MODEL --data train.jsonl
#
# A 4-bit model of about 8B parameters on a 24 GB card. With 40 GB, turn gradient_checkpointing off.
max_length: 2048
batch_size: 4
gradient_checkpointing: true
learning_rate: 2e-4
schedule: cosine
warmup_steps: 10
eval_steps: 100
