name: A10G
reported_as: "A10G"
usable_gib: 22.0
capability: 8.6
tflops: 70
# Assumed, not measured: what large products, elementwise kernels and an all-reduce sustain.
rates: {tflops: 60, memory_gbps: 500, link_gbps: 8}
