# accelerate launch --config_file recipes/accelerate/fsdp2.yaml --num_processes 8 recipes/qlora.py ...
#
# Shards the packed base, the adapters and their optimizer. The unit is the decoder layer, so no policy is needed.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
