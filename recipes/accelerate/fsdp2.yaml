# accelerate launch --config_file recipes/accelerate/fsdp2.yaml --num_processes 8 recipes/qlora.py ...
#
# Shards the packed base, and large adapters with their optimizer.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  # qtrain's trainer ignores the rest, which is for transformers' Trainer, TRL and loops of your own.
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP  # without a policy, all the layers are gathered at once
  fsdp_state_dict_type: FULL_STATE_DICT  # with any other, save_model writes nothing
  fsdp_cpu_ram_efficient_loading: false  # every process has loaded the base, so none needs it sent
