name: L40S
reported_as: "L40S"
usable_gib: 44.3
capability: 8.9
tflops: 362
