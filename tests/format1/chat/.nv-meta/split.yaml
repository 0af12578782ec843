split_parts:
  train:
  - train-000000.tar
  val: []
  test: []
exclude: []
