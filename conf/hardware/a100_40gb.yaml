name: A100 40 GB
reported_as: "A100"
usable_gib: 39.4
capability: 8.0
tflops: 312
