name: H200
reported_as: "H200"
usable_gib: 139.7
capability: 9.0
tflops: 989
