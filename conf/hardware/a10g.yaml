name: A10G
reported_as: "A10G"
usable_gib: 22.0
capability: 8.6
tflops: 70
