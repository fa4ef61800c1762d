# One GPU: the first that CUDA_VISIBLE_DEVICES leaves. With none, the run uses the CPU.
compute_environment: LOCAL_MACHINE
mixed_precision: "no"       # the recipe's memory.precision decides
dynamo_config: {dynamo_backend: "NO"}
distributed_type: "NO"
num_machines: 1
num_processes: 1
