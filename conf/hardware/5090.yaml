name: RTX 5090
reported_as: "5090"
usable_gib: 31.3
capability: 12.0
tflops: 209.5
