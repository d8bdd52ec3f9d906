name: A100 80 GB
reported_as: "A100"
usable_gib: 79.1
capability: 8.0
tflops: 312
