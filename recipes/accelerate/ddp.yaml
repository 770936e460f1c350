# accelerate launch --config_file recipes/accelerate/ddp.yaml --num_processes 8 recipes/qlora.py ...
#
# Every GPU holds the whole model. The fastest choice wherever that fits.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
