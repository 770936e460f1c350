# On each machine, with its own N, counted from 0, and the address of machine 0:
# accelerate launch --config_file recipes/accelerate/multi_node.yaml --machine_rank N --main_process_ip ADDRESS \
#     recipes/qlora.py --shard_over 8 --output_dir SHARED_FOLDER ...
#
# FSDP2 over two machines of eight GPUs. Groups of up to eight, for shards, rows or experts, stay within one machine.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  # qtrain's trainer ignores the rest, which is for transformers' Trainer, TRL and loops of your own.
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP  # without a policy, all the layers are gathered at once
  fsdp_state_dict_type: FULL_STATE_DICT  # with any other, save_model writes nothing
  fsdp_cpu_ram_efficient_loading: false  # every process has loaded the base, so none needs it sent
