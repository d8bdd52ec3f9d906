name: A100 80 GB
reported_as: "A100"
usable_gib: 79.1
capability: 8.0
tflops: 312
# Assumed, not measured: what large products, elementwise kernels and an all-reduce sustain.
rates: {tflops: 230, memory_gbps: 1750, link_gbps: 200}
