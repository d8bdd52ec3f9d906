name: L4
reported_as: "L4"
usable_gib: 22.0
capability: 8.9
tflops: 121
