# Data parallel on one machine. Give --num_processes for more than two GPUs.
compute_environment: LOCAL_MACHINE
mixed_precision: "no"       # the recipe's memory.precision decides
dynamo_config: {dynamo_backend: "NO"}
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
