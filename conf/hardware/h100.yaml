name: H100 SXM
reported_as: "H100 80GB HBM3"
usable_gib: 79.1
capability: 9.0
tflops: 989
# Assumed, not measured: what large products, elementwise kernels and an all-reduce sustain.
rates: {tflops: 700, memory_gbps: 2800, link_gbps: 350}
