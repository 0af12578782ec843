"""The pieces of `ChatMLTaskEncoder`, from the chat template to the batch layouts."""
