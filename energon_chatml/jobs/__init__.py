"""What `convert` and `tokenize` share: tasks that run locally or on Ray, restarts, and rejected rows."""
