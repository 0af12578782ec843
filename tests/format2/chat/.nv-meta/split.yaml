split_parts:
  train:
  - train-000000.tar
  val: []
  test:
  - test-000000.tar
exclude: []
