# The CPU, even on a machine with a GPU.
compute_environment: LOCAL_MACHINE
mixed_precision: "no"       # the recipe's memory.precision decides
dynamo_config: {dynamo_backend: "NO"}
distributed_type: "NO"
use_cpu: true
num_machines: 1
num_processes: 1
