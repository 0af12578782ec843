# A metadataset: pass this file where a dataset's path goes. Paths are relative to it.
# A weight counts samples, not tokens.
__module__: megatron.energon
__class__: MetadatasetV2
splits:
  train:
    blend:
      - {path: documents, weight: 1}
      - {path: chats, weight: 3}
  val:
    blend:
      - {path: documents, split_part: val}
      - {path: chats, split_part: val}
