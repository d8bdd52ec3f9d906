name: H200
reported_as: "H200"
usable_gib: 139.7
capability: 9.0
tflops: 989
# Assumed, not measured: what large products, elementwise kernels and an all-reduce sustain.
rates: {tflops: 700, memory_gbps: 4000, link_gbps: 350}
