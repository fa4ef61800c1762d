# FSDP2: each GPU holds a slice of every block. fitbooth chooses what to wrap.
compute_environment: LOCAL_MACHINE
mixed_precision: "no"       # the recipe's memory.precision decides
dynamo_config: {dynamo_backend: "NO"}
distributed_type: FSDP
fsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: true}
num_machines: 1
num_processes: 2
