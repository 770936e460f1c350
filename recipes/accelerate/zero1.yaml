# accelerate launch --config_file recipes/accelerate/zero1.yaml --num_processes 8 recipes/qlora.py ...
#
# Shards the adapters' optimizer. Every GPU holds the whole base.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
  zero_stage: 1
