# Data parallel on two machines that mount the same output folder. On each, add
# --machine_rank (0 or 1) and --main_process_ip (the address of machine 0).
compute_environment: LOCAL_MACHINE
mixed_precision: "no"       # the recipe's memory.precision decides
dynamo_config: {dynamo_backend: "NO"}
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 2            # GPUs on all machines together
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
