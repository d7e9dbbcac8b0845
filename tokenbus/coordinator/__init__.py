"""Routes requests to workers, retries them after faults and cancels them. Ingress and jobs processes each run one."""
