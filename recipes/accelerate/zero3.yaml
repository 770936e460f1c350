# accelerate launch --config_file recipes/accelerate/zero3.yaml --num_processes 8 recipes/qlora.py ...
#
# Shards the packed base, the adapters and their optimizer.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
  zero_stage: 3
