description: Add two float16 matrices of size x size into a third, and return it.
ranking_by: geom
tests:
  - {size: 1, seed: 1}
  - {size: 37, seed: 2}
  - {size: 128, seed: 3}
benchmarks:
  - {size: 1024, seed: 4}
  - {size: 4096, seed: 5}
