name: A100 40 GB
reported_as: "A100"
usable_gib: 39.4
capability: 8.0
tflops: 312
# Assumed, not measured: what large products, elementwise kernels and an all-reduce sustain.
rates: {tflops: 230, memory_gbps: 1350, link_gbps: 200}
