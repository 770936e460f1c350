# On each machine, with its own N, counted from 0, and the address of machine 0:
# accelerate launch --config_file recipes/accelerate/multi_node.yaml --machine_rank N --main_process_ip ADDRESS \
#     recipes/qlora.py --sequence_parallel 8 --output_dir SHARED_FOLDER ...
#
# FSDP2 over two machines of eight GPUs. Groups of up to eight then exchange within one machine.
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
